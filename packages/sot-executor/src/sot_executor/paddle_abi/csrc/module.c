/* The module, and what all its parts need of C++. */

#include "native.h"

#include <dlfcn.h>

void *paddle_library;

int
find_symbols(const Symbol *table)
{
    for (; table->name != NULL; table++) {
        void *address = dlsym(paddle_library, table->name);
        if (address == NULL) {
            return 0;
        }
        memcpy(table->pointer, &address, sizeof(address));
    }
    return 1;
}

void
drop_use(Counter *counter)
{
    if (atomic_fetch_sub(&counter->uses, 1) == 1) {
        counter->class->dispose(counter);
        if (atomic_fetch_sub(&counter->weak_uses, 1) == 1) {
            counter->class->destroy(counter);
        }
    }
}

/* Return a bit for each row whose word no longer has its usual bits. */
static PyObject *
changed_words(PyObject *Py_UNUSED(module), PyObject *table)
{
    const struct { const uint64_t *word; uint64_t mask, usual; } *rows
        = (const void *)PyBytes_AsString(table);
    long changed = 0;
    for (size_t i = 0; rows && i < Py_SIZE(table) / sizeof(*rows); i++) {
        long differs = (*rows[i].word & rows[i].mask) != rows[i].usual;
        changed |= differs << i;
    }
    return rows ? PyLong_FromLong(changed) : NULL;
}

static PyMethodDef functions[] = {
    {"changed_words", changed_words, METH_O, NULL},
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "sot_executor.paddle_abi._native",
    .m_doc = "The executor's runtime.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC
PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL
        && (PyModule_AddFunctions(module, tensor_functions) < 0
            || PyModule_AddFunctions(module, region_functions) < 0
            || PyModule_AddFunctions(module, node_functions) < 0
            || PyModule_AddFunctions(module, generator_functions) < 0))
    {
        Py_CLEAR(module);
    }
    return module;
}
