/* The Python interface. It is in C so that using it makes no frames for the hook to offer. */

#include "hook.h"
#include "scopes.h"

static PyObject *
intercept_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *positional_only[] = {"", NULL};
    PyObject *callback;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O:intercept", positional_only, &callback)) {
        return NULL;
    }
    if (callback != Py_None && !PyCallable_Check(callback)) {
        return PyErr_Format(PyExc_TypeError, "intercept() takes a callable or None, not %.100s",
                            Py_TYPE(callback)->tp_name);
    }
    Intercept *self = (Intercept *)type->tp_alloc(type, 0);
    if (self != NULL && callback != Py_None) {
        self->callback = Py_NewRef(callback);
    }
    return (PyObject *)self;
}

/* Like a tuple it is immutable, so some other member of any cycle will break it: no tp_clear. */
static int
intercept_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Intercept *)self)->callback);
    return 0;
}

static void
intercept_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_CLEAR(((Intercept *)self)->callback);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *
intercept_enter(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return scopes_enter(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *
intercept_exit(PyObject *self, PyObject *Py_UNUSED(exc_info))
{
    return scopes_leave(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef intercept_methods[] = {
    {"__enter__", intercept_enter, METH_NOARGS, NULL},
    {"__exit__", intercept_exit, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyDoc_STRVAR(intercept_doc,
"intercept(callback, /)\n--\n\n"
"A context manager that offers this thread's Python calls to a callback.\n\n"
"callback(function, args, kwargs) returns None to let the call run, or a callable\n"
"to call in its place. Interception is off while either runs. Blocks nest, and\n"
"intercept(None) switches interception off.");

static PyTypeObject intercept_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_hook.intercept",
    .tp_doc = intercept_doc,
    .tp_basicsize = sizeof(Intercept),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = intercept_new,
    .tp_traverse = intercept_traverse,
    .tp_dealloc = intercept_dealloc,
    .tp_methods = intercept_methods,
};

/* Return a new reference to a borrowed object, or to None for NULL. */
static PyObject *
or_none(PyObject *object)
{
    return Py_NewRef(object == NULL ? Py_None : object);
}

static PyObject *
current(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return or_none(scopes_callback());
}

static PyObject *
suspended(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return or_none(scopes_paused_callback());
}

static PyObject *
skip(PyObject *Py_UNUSED(module), PyObject *code)
{
    if (!PyCode_Check(code)) {
        return PyErr_Format(PyExc_TypeError, "skip() takes a code object, such as function.__code__, not %.100s",
                            Py_TYPE(code)->tp_name);
    }
    return hook_skip(code) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"current", current, METH_NOARGS,
     PyDoc_STR("current($module, /)\n--\n\nThis thread's callback, or None while interception is off.")},
    {"suspended", suspended, METH_NOARGS,
     PyDoc_STR("suspended($module, /)\n--\n\n"
               "Inside a callback or a replacement, the callback that was switched off for it; else None.")},
    {"skip", skip, METH_O,
     PyDoc_STR("skip($module, code, /)\n--\n\n"
               "Never offer this code's frames again, in any thread. The frames that it calls still are.")},
    {NULL, NULL, 0, NULL},
};

static int
module_exec(PyObject *module)
{
    if (PyInterpreterState_Get() != PyInterpreterState_Main()) {
        PyErr_SetString(PyExc_ImportError, "sot_hook works only in the main interpreter");
        return -1;
    }
    return hook_init() < 0 ? -1 : PyModule_AddType(module, &intercept_type);
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, module_exec},
    {0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "sot_hook._hook",
    .m_methods = functions,
    .m_slots = slots,
};

PyMODINIT_FUNC
PyInit__hook(void)
{
    return PyModuleDef_Init(&definition);
}
