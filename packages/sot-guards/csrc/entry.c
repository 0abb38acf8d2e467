/* Entry: one translation, with what a call must look like to use it. */

#include "native.h"

/* Given equal counts, equal names imply equally many positional arguments. */
static int
same_keywords(PyObject *wanted, PyObject *found)
{
    Py_ssize_t count = found == NULL ? 0 : PyTuple_GET_SIZE(found);
    if (count != PyTuple_GET_SIZE(wanted)) {
        return 0;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *a = PyTuple_GET_ITEM(wanted, i);
        PyObject *b = PyTuple_GET_ITEM(found, i);
        if (a != b && !(PyUnicode_Check(a) && PyUnicode_Check(b)
                        && PyUnicode_Compare(a, b) == 0))
        {
            return 0;
        }
    }
    return 1;
}

static int
run_audited(Entry *entry, const Call *call, Values *inputs)
{
    int verdict = program_run(entry->program, call, inputs);
    if (verdict < 0) {
        return -1;
    }
    PyObject *result = PyObject_CallFunction(entry->audit, "ONO", call->target,
                                             call_arguments(call),
                                             verdict ? Py_True : Py_False);
    if (result == NULL) {
        if (verdict) {
            values_release(inputs);
        }
        return -1;
    }
    Py_DECREF(result);
    return verdict;
}

static int
run_guards(Entry *entry, const Call *call, Values *inputs)
{
    if (entry->audit != Py_None) {
        return run_audited(entry, call, inputs);
    }
    if (entry->precheck != NULL) {
        int verdict = program_run(entry->precheck, call, inputs);
        if (verdict <= 0) {
            return verdict;
        }
        values_release(inputs);
    }
    int trusted = entry->streak >= entry->shortcut_after;
    return program_run(trusted ? entry->shortcut : entry->program, call,
                       inputs);
}

int
entry_accepts(Entry *entry, const Scope *scope, const Call *call,
              Values *inputs)
{
    int verdict = 0;
    if (entry->scope.context == scope->context
        && entry->scope.options == scope->options
        && entry->count == call->count
        && same_keywords(entry->keywords, call->keywords))
    {
        verdict = run_guards(entry, call, inputs);
    }
    if (verdict <= 0) {
        entry->streak = 0;
    }
    else if (entry->streak < entry->shortcut_after) {
        entry->streak++;
    }
    return verdict;
}

static PyObject *
entry_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *names[] = {
        "context", "options", "count", "keywords", "function", "program",
        "shortcut", "shortcut_after", "audit", NULL,
    };
    PyObject *context, *options, *keywords, *function, *program;
    PyObject *shortcut = NULL, *audit = Py_None;
    Py_ssize_t count, shortcut_after = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOnO!OO!|O!nO:Entry",
                                     names, &context, &options, &count,
                                     &PyTuple_Type, &keywords, &function,
                                     &Program_Type, &program,
                                     &Program_Type, &shortcut,
                                     &shortcut_after, &audit))
    {
        return NULL;
    }
    Entry *self = (Entry *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->scope.context = Py_NewRef(context);
        self->scope.options = Py_NewRef(options);
        self->count = count;
        self->keywords = Py_NewRef(keywords);
        self->function = Py_NewRef(function);
        self->program = (Program *)Py_NewRef(program);
        self->shortcut = (Program *)Py_NewRef(shortcut ? shortcut : program);
        self->shortcut_after = shortcut_after;
        self->audit = Py_NewRef(audit);
    }
    return (PyObject *)self;
}

static int
entry_traverse(Entry *self, visitproc visit, void *arg)
{
    Py_VISIT(self->scope.context);
    Py_VISIT(self->scope.options);
    Py_VISIT(self->keywords);
    Py_VISIT(self->function);
    Py_VISIT(self->program);
    Py_VISIT(self->shortcut);
    Py_VISIT(self->audit);
    Py_VISIT(self->precheck);
    return 0;
}

static void
entry_dealloc(Entry *self)
{
    PyObject_GC_UnTrack(self);
    Py_DECREF(self->scope.context);
    Py_DECREF(self->scope.options);
    Py_DECREF(self->keywords);
    Py_DECREF(self->function);
    Py_DECREF(self->program);
    Py_DECREF(self->shortcut);
    Py_DECREF(self->audit);
    Py_XDECREF(self->precheck);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *
entry_set_precheck(Entry *self, PyObject *args)
{
    PyObject *program;
    if (!PyArg_ParseTuple(args, "O!", &Program_Type, &program)) {
        return NULL;
    }
    /* Never replaced, since another thread may be running it. */
    if (self->precheck == NULL) {
        self->precheck = (Program *)Py_NewRef(program);
    }
    Py_RETURN_NONE;
}

static PyMethodDef entry_methods[] = {
    {"set_precheck", AS_METHOD(entry_set_precheck), METH_VARARGS,
     "Reject the calls that this program rejects, before trying the guards."},
    {0},
};

static PyMemberDef entry_members[] = {
    {"context", T_OBJECT, offsetof(Entry, scope.context), READONLY, NULL},
    {"options", T_OBJECT, offsetof(Entry, scope.options), READONLY, NULL},
    {"count", T_PYSSIZET, offsetof(Entry, count), READONLY, NULL},
    {"keywords", T_OBJECT, offsetof(Entry, keywords), READONLY, NULL},
    {"precheck", T_OBJECT, offsetof(Entry, precheck), READONLY, NULL},
    {0},
};

PyTypeObject Entry_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_guards._native.EntryBase",
    .tp_doc = "The part of a cache entry that a hit needs.",
    .tp_basicsize = sizeof(Entry),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = entry_new,
    .tp_traverse = (traverseproc)entry_traverse,
    .tp_dealloc = (destructor)entry_dealloc,
    .tp_methods = entry_methods,
    .tp_members = entry_members,
};
