/* sot_guards._native: everything that runs on a cache hit. */

#include "native.h"

PyObject *missing;
PyObject *declined;
PyTypeObject *deque_type;
PyObject *bound_names[3];

typedef struct {
    PyObject_HEAD
    const char *name;           /* a literal */
} Sentinel;

static PyObject *
sentinel_name(PyObject *self)
{
    return PyUnicode_FromString(((Sentinel *)self)->name);
}

static PyTypeObject Sentinel_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_guards._native.Sentinel",
    .tp_basicsize = sizeof(Sentinel),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_repr = sentinel_name,
};

static int
add_sentinel(PyObject *module, const char *name, PyObject **global)
{
    Sentinel *sentinel = PyObject_New(Sentinel, &Sentinel_Type);
    if (sentinel == NULL) {
        return -1;
    }
    sentinel->name = name;
    *global = (PyObject *)sentinel;
    return PyModule_AddObjectRef(module, name, *global);
}

static int
intern(const char *text, PyObject **global)
{
    *global = PyUnicode_InternFromString(text);
    return *global == NULL ? -1 : 0;
}

static int
import_deque(void)
{
    PyObject *collections = PyImport_ImportModule("_collections");
    if (collections == NULL) {
        return -1;
    }
    deque_type = (PyTypeObject *)PyObject_GetAttrString(collections, "deque");
    Py_DECREF(collections);
    return deque_type == NULL ? -1 : 0;
}

static int
populate(PyObject *module)
{
    PyTypeObject *types[] = {
        &Cache_Type, &Dispatcher_Type, &Entry_Type, &Program_Type,
        &Sentinel_Type, &Table_Type, &TailCall_Type, &TensorProbe_Type,
        &Term_Type,
    };
    for (size_t i = 0; i < Py_ARRAY_LENGTH(types); i++) {
        if (PyModule_AddType(module, types[i]) < 0) {
            return -1;
        }
    }
    if (interrupts_init(module) < 0
        || add_sentinel(module, "MISSING", &missing) < 0
        || add_sentinel(module, "DECLINED", &declined) < 0
        || intern("start", &bound_names[0]) < 0
        || intern("stop", &bound_names[1]) < 0
        || intern("step", &bound_names[2]) < 0)
    {
        return -1;
    }
    return import_deque();
}

static PyObject *
module_instance_dict(PyObject *Py_UNUSED(module), PyObject *object)
{
    return instance_dict(object);
}

static PyMethodDef functions[] = {
    {"instance_dict", module_instance_dict, METH_O,
     "An object's real __dict__, which a class can hide from Python code."},
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "sot_guards._native",
    .m_doc = "The guard evaluator and the dispatcher.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC
PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL && populate(module) < 0) {
        Py_CLEAR(module);
    }
    return module;
}
