/* Table: the entries of one piece of code, most recently hit first.

   A guard can run Python code, during which other threads and weak reference
   callbacks edit the table. So a search holds the list that it started on,
   and a list is changed in place only while the table is its one owner. */

#include "native.h"

static void
move_to_front(PyObject *entries, Py_ssize_t index)
{
    PyObject **items = PySequence_Fast_ITEMS(entries);
    PyObject *entry = items[index];
    memmove(items + 1, items, index * sizeof(PyObject *));
    items[0] = entry;
}

int
table_find(Table *table, const Scope *scope, const Call *call, Entry **found,
           Values *inputs)
{
    PyObject *entries = Py_NewRef(table->entries);
    int verdict = 0;
    for (Py_ssize_t i = 0; verdict == 0 && i < PyList_GET_SIZE(entries); i++) {
        Entry *entry = (Entry *)PyList_GET_ITEM(entries, i);
        verdict = entry_accepts(entry, scope, call, inputs);
        if (verdict > 0) {
            *found = (Entry *)Py_NewRef(entry);
            if (!entry->was_hit) {
                entry->was_hit = true;
                table->unused = table->misses_to_skip = 0;
            }
            /* Two owners are the table and this search: nobody else looks. */
            int unshared = entries == table->entries
                           && Py_REFCNT(entries) == 2;
            if (i > 0 && unshared) {
                move_to_front(entries, i);
            }
        }
    }
    Py_DECREF(entries);
    return verdict;
}

/* Store the new list (stolen) before releasing the old, which runs code. */
static void
replace_entries(Table *table, PyObject *entries)
{
    PyObject *full_in = table->full_in;
    table->full_in = NULL;
    Py_SETREF(table->entries, entries);
    Py_XDECREF(full_in);
}

/* Append all entries but unwanted to list. This runs no other code. */
static int
copy_entries(const Table *table, PyObject *list, PyObject *unwanted)
{
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(table->entries); i++) {
        PyObject *entry = PyList_GET_ITEM(table->entries, i);
        if (entry != unwanted && PyList_Append(list, entry) < 0) {
            return -1;
        }
    }
    return 0;
}

static PyObject *
table_add(Table *self, PyObject *args)
{
    PyObject *entry;
    Py_ssize_t limit;
    if (!PyArg_ParseTuple(args, "O!n", &Entry_Type, &entry, &limit)) {
        return NULL;
    }
    PyObject *entries = Py_BuildValue("[O]", entry);
    if (entries == NULL || copy_entries(self, entries, entry) < 0) {
        Py_XDECREF(entries);
        return NULL;
    }
    if (PyList_GET_SIZE(entries) <= limit) {
        self->additions++;
        replace_entries(self, entries);
    }
    else {
        Py_DECREF(entries);
    }
    Py_RETURN_NONE;
}

static PyObject *
table_discard(Table *self, PyObject *entry)
{
    PyObject *entries = PyList_New(0);
    if (entries == NULL || copy_entries(self, entries, entry) < 0) {
        Py_XDECREF(entries);
        return NULL;
    }
    replace_entries(self, entries);
    Py_RETURN_NONE;
}

static PyObject *
table_discard_all(Table *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *entries = PyList_New(0);
    if (entries == NULL) {
        return NULL;
    }
    replace_entries(self, entries);
    Py_RETURN_NONE;
}

static PyObject *
table_snapshot(Table *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *entries = PyList_New(0);
    if (entries != NULL && copy_entries(self, entries, NULL) < 0) {
        Py_CLEAR(entries);
    }
    return entries;
}

static PyObject *
table_mark_full(Table *self, PyObject *args)
{
    PyObject *context;
    Py_ssize_t limit;
    if (!PyArg_ParseTuple(args, "On", &context, &limit)) {
        return NULL;
    }
    if (PyList_GET_SIZE(self->entries) < limit) {
        Py_RETURN_FALSE;
    }
    Py_XSETREF(self->full_in, Py_NewRef(context));
    Py_RETURN_TRUE;
}

static Py_ssize_t
table_length(Table *self)
{
    return PyList_GET_SIZE(self->entries);
}

static PyObject *
table_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
          PyObject *Py_UNUSED(kwargs))
{
    Table *self = (Table *)type->tp_alloc(type, 0);
    if (self != NULL && (self->entries = PyList_New(0)) == NULL) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static int
table_traverse(Table *self, visitproc visit, void *arg)
{
    Py_VISIT(self->entries);
    Py_VISIT(self->full_in);
    return 0;
}

static int
table_clear(Table *self)
{
    Py_CLEAR(self->full_in);
    return 0;
}

static void
table_dealloc(Table *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->entries);
    Py_XDECREF(self->full_in);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef table_methods[] = {
    {"_add", AS_METHOD(table_add), METH_VARARGS,
     "Put an entry first, unless that would exceed the limit."},
    {"_discard", AS_METHOD(table_discard), METH_O,
     "Remove an entry, if it is there."},
    {"_discard_all", AS_METHOD(table_discard_all), METH_NOARGS,
     "Remove every entry."},
    {"_snapshot", AS_METHOD(table_snapshot), METH_NOARGS,
     "A new list of the entries."},
    {"_mark_full", AS_METHOD(table_mark_full), METH_VARARGS,
     "Whether the limit is reached. If so, misses in this context stay in C\n"
     "until the entries change."},
    {0},
};

static PyMemberDef table_members[] = {
    {"_additions", T_PYSSIZET, offsetof(Table, additions), READONLY, NULL},
    {"_unused", T_PYSSIZET, offsetof(Table, unused), 0, NULL},
    {"_misses_to_skip", T_PYSSIZET, offsetof(Table, misses_to_skip), 0, NULL},
    {0},
};

static PySequenceMethods table_as_sequence = {
    .sq_length = (lenfunc)table_length,
};

PyTypeObject Table_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_guards._native.TableBase",
    .tp_doc = "The part of a table that a hit needs.",
    .tp_basicsize = sizeof(Table),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = table_new,
    .tp_traverse = (traverseproc)table_traverse,
    .tp_clear = (inquiry)table_clear,
    .tp_dealloc = (destructor)table_dealloc,
    .tp_methods = table_methods,
    .tp_members = table_members,
    .tp_as_sequence = &table_as_sequence,
};
