/* Cache: serves a hit, and hands a miss to its Python subclass. */

#include "native.h"

/* This releases *inputs. */
static PyObject *
run_entry(const Entry *entry, Values *inputs)
{
    if (entry->function == Py_None) {
        values_release(inputs);
        return Py_NewRef(declined);
    }
    return values_call(inputs, entry->function);
}

/* Python only decides what to do, and it is done here, so that user code never
   runs beneath a frame of the cache. The plan is None to run the target, an
   entry to run once, or a function that finishes the call. */
static PyObject *
follow_plan(PyObject *plan, const Call *call)
{
    if (plan == Py_None) {
        return Py_NewRef(declined);
    }
    if (!PyObject_TypeCheck(plan, &Entry_Type)) {
        return PyObject_CallNoArgs(plan);
    }
    Values inputs;
    int verdict = program_run(((Entry *)plan)->program, call, &inputs);
    if (verdict <= 0) {
        return verdict < 0 ? NULL : Py_NewRef(declined);
    }
    return run_entry((Entry *)plan, &inputs);
}

/* additions is the table's count from before the search that missed. The
   result is a plan, or True to search again. */
static PyObject *
plan_miss(Dispatcher *dispatcher, PyObject *context, const Call *call,
          Py_ssize_t additions)
{
    Table *table = dispatcher->table;
    if (table->additions == additions) {
        if (table->full_in == context) {
            Py_RETURN_NONE;
        }
        if (table->misses_to_skip > 0) {
            table->misses_to_skip--;
            Py_RETURN_NONE;
        }
    }
    PyObject *keywords = call->keywords ? Py_NewRef(call->keywords)
                                        : PyTuple_New(0);
    return PyObject_CallMethod((PyObject *)dispatcher->cache, "_plan_miss",
                               "OONNn", dispatcher, context,
                               call_arguments(call), keywords, additions);
}

static PyObject *
serve(Dispatcher *dispatcher, const Scope *scope, const Call *call)
{
    for (;;) {
        Entry *entry;
        Values inputs;
        Py_ssize_t additions = dispatcher->table->additions;
        int verdict = table_find(dispatcher->table, scope, call, &entry,
                                 &inputs);
        if (verdict < 0) {
            return NULL;
        }
        if (verdict > 0) {
            dispatcher->cache->hit_count++;
            PyObject *result = run_entry(entry, &inputs);
            Py_DECREF(entry);
            return result;
        }
        PyObject *plan = plan_miss(dispatcher, scope->context, call, additions);
        if (plan != Py_True) {
            PyObject *result = plan == NULL ? NULL : follow_plan(plan, call);
            Py_XDECREF(plan);
            return result;
        }
        Py_DECREF(plan);
    }
}

PyObject *
cache_serve(Dispatcher *dispatcher, const Call *call)
{
    Cache *cache = dispatcher->cache;
    Scope scope = {NULL, dispatcher->options};
    if (cache->variable != NULL
        && PyContextVar_Get(cache->variable, NULL, &scope.context) < 0)
    {
        return NULL;
    }
    if (scope.context == NULL) {
        scope.context = Py_NewRef(missing);
    }
    PyObject *result = serve(dispatcher, &scope, call);
    Py_DECREF(scope.context);
    return result;
}

static int
cache_init(Cache *self, PyObject *args, PyObject *kwargs)
{
    static char *names[] = {"context", NULL};
    PyObject *variable;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O", names, &variable)) {
        return -1;
    }
    if (variable != Py_None && !PyContextVar_CheckExact(variable)) {
        PyErr_Format(PyExc_TypeError,
                     "context must be a ContextVar or None, not %s",
                     Py_TYPE(variable)->tp_name);
        return -1;
    }
    Py_XSETREF(self->variable,
               variable == Py_None ? NULL : Py_NewRef(variable));
    return 0;
}

static int
cache_traverse(Cache *self, visitproc visit, void *arg)
{
    Py_VISIT(self->variable);
    return 0;
}

static void
cache_dealloc(Cache *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->variable);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef cache_members[] = {
    {"hit_count", T_PYSSIZET, offsetof(Cache, hit_count), 0,
     "Calls served by an entry."},
    {0},
};

PyTypeObject Cache_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_guards._native.CacheBase",
    .tp_doc = "The part of a cache that a hit needs.",
    .tp_basicsize = sizeof(Cache),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)cache_init,
    .tp_traverse = (traverseproc)cache_traverse,
    .tp_dealloc = (destructor)cache_dealloc,
    .tp_members = cache_members,
};
