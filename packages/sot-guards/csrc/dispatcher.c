/* Dispatcher: stands in for a callable, and passes for a function. */

#include "native.h"

/* An entry that ran out of frames halfway could not even unwind the call. */
#define FRAMES_FOR_AN_ENTRY 30

static PyObject *
call_target(const Call *call)
{
    return PyObject_Vectorcall(call->target, call->args, call->nargsf,
                               call->keywords);
}

/* As cache_serve, with an empty table that is then dropped. An entry runs to
   its end, but a translator can deliver an interrupt on the way. */
static PyObject *
translate_again(const Dispatcher *dispatcher, const Call *call)
{
    PyObject *table = PyObject_CallMethod((PyObject *)dispatcher->cache,
                                          "new_table", "s", "an interrupted call");
    if (table == NULL) {
        return NULL;
    }
    PyObject *once = PyObject_CallFunction(
        (PyObject *)&Dispatcher_Type, "OONO",
        dispatcher->cache, dispatcher->target, table, dispatcher->options);
    if (once == NULL) {
        return NULL;
    }
    PyObject *result = cache_serve((Dispatcher *)once, call);
    Py_DECREF(once);
    return result;
}

static PyObject *
serve(Dispatcher *dispatcher, const Call *call)
{
    PyObject *result = cache_serve(dispatcher, call);
    if (result == declined && interrupts_pending()) {
        Py_SETREF(result, translate_again(dispatcher, call));
    }
    return result;
}

/* The trampoline. This steals result, which may be NULL. */
static PyObject *
follow_tail_calls(PyObject *result)
{
    while (result != NULL && Py_IS_TYPE(result, &TailCall_Type)) {
        TailCall *tail = (TailCall *)result;
        Py_ssize_t count = PyTuple_GET_SIZE(tail->args);
        Call call = {
            .target = tail->dispatcher->target,
            .args = PySequence_Fast_ITEMS(tail->args),
            .nargsf = (size_t)count,
            .count = count,
        };
        result = interrupts_pending() ? translate_again(tail->dispatcher, &call)
                                      : serve(tail->dispatcher, &call);
        if (result == declined) {
            Py_SETREF(result, call_target(&call));
        }
        Py_DECREF(tail);
    }
    return result;
}

static PyObject *
dispatcher_vectorcall(PyObject *callable, PyObject *const *args, size_t nargsf,
                      PyObject *keywords)
{
    Dispatcher *self = (Dispatcher *)callable;
    Call call = {
        .target = self->target,
        .args = args,
        .nargsf = nargsf,
        .keywords = keywords,
        .count = PyVectorcall_NARGS(nargsf)
                 + (keywords != NULL ? PyTuple_GET_SIZE(keywords) : 0),
    };
    int token = stack_enter();
    if (token < 0) {
        return NULL;
    }
    bool has_room = frames_remaining() >= FRAMES_FOR_AN_ENTRY;
    bool was_holding = interrupts_hold();
    PyObject *result = has_room ? serve(self, &call) : Py_NewRef(declined);
    bool is_declined = result == declined;
    result = interrupts_release(was_holding, follow_tail_calls(result));
    if (is_declined && result != NULL) {
        /* This target is the user's own, so its result is never an order. */
        Py_SETREF(result, call_target(&call));
    }
    stack_leave(token);
    return result;
}

static PyObject *
dispatcher_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *names[] = {"cache", "target", "table", "options", NULL};
    PyObject *cache, *target, *table, *options;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O!OO!O:Dispatcher", names,
                                     &Cache_Type, &cache, &target,
                                     &Table_Type, &table, &options))
    {
        return NULL;
    }
    Dispatcher *self = (Dispatcher *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->vectorcall = dispatcher_vectorcall;
        self->cache = (Cache *)Py_NewRef(cache);
        self->target = Py_NewRef(target);
        self->table = (Table *)Py_NewRef(table);
        self->options = Py_NewRef(options);
    }
    return (PyObject *)self;
}

static int
dispatcher_traverse(Dispatcher *self, visitproc visit, void *arg)
{
    Py_VISIT(self->cache);
    Py_VISIT(self->target);
    Py_VISIT(self->table);
    Py_VISIT(self->options);
    Py_VISIT(self->dict);
    return 0;
}

static void
dispatcher_dealloc(Dispatcher *self)
{
    PyObject_GC_UnTrack(self);
    Py_TRASHCAN_BEGIN(self, dispatcher_dealloc)
    if (self->weakrefs != NULL) {
        PyObject_ClearWeakRefs((PyObject *)self);
    }
    Py_DECREF(self->cache);
    Py_DECREF(self->target);
    Py_DECREF(self->table);
    Py_DECREF(self->options);
    Py_XDECREF(self->dict);
    Py_TYPE(self)->tp_free(self);
    Py_TRASHCAN_END
}

static PyObject *
dispatcher_bind(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(owner))
{
    if (instance == NULL || instance == Py_None) {
        return Py_NewRef(self);
    }
    return PyMethod_New(self, instance);
}

static PyObject *
dispatcher_repr(Dispatcher *self)
{
    return PyUnicode_FromFormat("<dispatcher of %R>", self->target);
}

static PyObject *
dispatcher_itself(PyObject *self, PyObject *Py_UNUSED(memo))
{
    return Py_NewRef(self);
}

/* Given a string, pickle stores a reference to the global of that name. */
static PyObject *
dispatcher_reduce(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *name = PyObject_GetAttrString(self, "__qualname__");
    if (name == NULL && PyErr_ExceptionMatches(PyExc_AttributeError)) {
        PyErr_SetString(PyExc_TypeError,
                        "cannot pickle a dispatcher that has no __qualname__");
    }
    return name;
}

static PyMethodDef dispatcher_methods[] = {
    {"__copy__", dispatcher_itself, METH_NOARGS, NULL},
    {"__deepcopy__", dispatcher_itself, METH_O, NULL},
    {"__reduce__", dispatcher_reduce, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef dispatcher_members[] = {
    {"target", T_OBJECT, offsetof(Dispatcher, target), READONLY, NULL},
    {"table", T_OBJECT, offsetof(Dispatcher, table), READONLY, NULL},
    {"options", T_OBJECT, offsetof(Dispatcher, options), READONLY, NULL},
    {0},
};

static PyGetSetDef dispatcher_getsets[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {0},
};

PyTypeObject Dispatcher_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_guards.Dispatcher",
    .tp_doc = "Calls a target through a cache. OpcodeExecutorCache.dispatcher "
              "makes one.",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC
                | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_vectorcall_offset = offsetof(Dispatcher, vectorcall),
    .tp_dictoffset = offsetof(Dispatcher, dict),
    .tp_weaklistoffset = offsetof(Dispatcher, weakrefs),
    .tp_new = dispatcher_new,
    .tp_traverse = (traverseproc)dispatcher_traverse,
    .tp_dealloc = (destructor)dispatcher_dealloc,
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = dispatcher_bind,
    .tp_repr = (reprfunc)dispatcher_repr,
    .tp_methods = dispatcher_methods,
    .tp_members = dispatcher_members,
    .tp_getset = dispatcher_getsets,
};
