/* TailCall: a result that tells the dispatcher what to call next. */

#include "native.h"

/* Generated code makes one at every graph break, so this skips the argument
   tuple and the parser that tp_new would need. */
static PyObject *
tailcall_construct(PyObject *type, PyObject *const *args, size_t nargsf,
                   PyObject *keywords)
{
    if (PyVectorcall_NARGS(nargsf) != 2
        || (keywords != NULL && PyTuple_GET_SIZE(keywords) > 0)
        || !Py_IS_TYPE(args[0], &Dispatcher_Type) || !PyTuple_Check(args[1]))
    {
        PyErr_SetString(PyExc_TypeError,
                        "TailCall takes a Dispatcher and a tuple");
        return NULL;
    }
    TailCall *self = PyObject_GC_New(TailCall, (PyTypeObject *)type);
    if (self != NULL) {
        self->dispatcher = (Dispatcher *)Py_NewRef(args[0]);
        self->args = Py_NewRef(args[1]);
        PyObject_GC_Track(self);
    }
    return (PyObject *)self;
}

static PyObject *
tailcall_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    return PyVectorcall_Call((PyObject *)type, args, kwargs);
}

static int
tailcall_traverse(TailCall *self, visitproc visit, void *arg)
{
    Py_VISIT(self->dispatcher);
    Py_VISIT(self->args);
    return 0;
}

static void
tailcall_dealloc(TailCall *self)
{
    PyObject_GC_UnTrack(self);
    Py_DECREF(self->dispatcher);
    Py_DECREF(self->args);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef tailcall_members[] = {
    {"dispatcher", T_OBJECT, offsetof(TailCall, dispatcher), READONLY, NULL},
    {"args", T_OBJECT, offsetof(TailCall, args), READONLY, NULL},
    {0},
};

PyTypeObject TailCall_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_guards.TailCall",
    .tp_doc = "TailCall(dispatcher, args, /)\n--\n\n"
              "Returned by translated code: go on with dispatcher(*args).",
    .tp_basicsize = sizeof(TailCall),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = tailcall_new,
    .tp_vectorcall = tailcall_construct,
    .tp_traverse = (traverseproc)tailcall_traverse,
    .tp_dealloc = (destructor)tailcall_dealloc,
    .tp_members = tailcall_members,
};
