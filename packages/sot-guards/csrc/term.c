/* TermBase: the identity of a source or a guard. A translation hashes and
   compares tens of thousands of them. */

#include "native.h"

typedef struct {
    PyObject_HEAD
    PyObject *operands;         /* strong; NULL until it is sealed */
    PyObject *label;            /* strong */
    Py_hash_t hash;
} Term;

#define MOST_NESTED 4           /* tuples within one field */

/* Whether obj (borrowed) can never lead back to what holds it. */
static int
is_acyclic(PyObject *obj, int depth)
{
    if (PyTuple_CheckExact(obj) && PyObject_GC_IsTracked(obj)) {
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(obj); i++) {
            if (depth == MOST_NESTED
                || !is_acyclic(PyTuple_GET_ITEM(obj, i), depth + 1))
            {
                return 0;
            }
        }
        PyObject_GC_UnTrack(obj);
        return 1;
    }
    if (PyWeakref_CheckRefExact(obj)) {
        return ((PyWeakReference *)obj)->wr_callback == NULL;
    }
    if (PyTuple_CheckExact(obj) || PyObject_TypeCheck(obj, &Term_Type)) {
        return !PyObject_GC_IsTracked(obj);
    }
    return !PyObject_IS_GC(obj);
}

static int
may_close_cycle(PyObject *field, void *type)
{
    return field != type && !is_acyclic(field, 0);
}

static PyObject *
term_seal(Term *self, PyObject *const *args, Py_ssize_t count)
{
    if (count < 1 || count > 2 || !PyTuple_CheckExact(args[0])
        || self->operands != NULL)
    {
        PyErr_SetString(PyExc_TypeError,
                        "a term is sealed once, with a tuple and a label");
        return NULL;
    }
    PyObject *label = count > 1 ? args[1] : Py_None;
    PyObject *key = PyTuple_Pack(3, Py_TYPE(self), label, args[0]);
    if (key == NULL) {
        return NULL;
    }
    Py_hash_t hash = PyObject_Hash(key);
    Py_DECREF(key);
    if (hash == -1) {
        return NULL;
    }
    self->hash = hash;
    self->operands = Py_NewRef(args[0]);
    self->label = Py_NewRef(label);
    /* As CPython does for tuples: a large model leaves 100,000 objects fewer
       for each collection to walk. */
    PyTypeObject *type = Py_TYPE(self);
    if (type->tp_dictoffset == 0
        && type->tp_traverse((PyObject *)self, may_close_cycle, type) == 0)
    {
        PyObject_GC_UnTrack(self);
    }
    Py_RETURN_NONE;
}

static Py_hash_t
term_hash(Term *self)
{
    return self->hash;
}

#define TOO_LARGE 2
#define MOST_COMPARED 200       /* pairs of nodes, which bounds the C stack */

/* 1 if they are equal, 0 if not, TOO_LARGE once *budget is spent, or -1 with
   an exception set. Both are borrowed. */
static int
terms_equal(PyObject *left, PyObject *right, int *budget)
{
    if (left == right) {
        return 1;
    }
    if (Py_TYPE(left) != Py_TYPE(right) || !PyObject_TypeCheck(left, &Term_Type)) {
        return 0;
    }
    Term *a = (Term *)left, *b = (Term *)right;
    if (a->hash != b->hash || a->operands == NULL || b->operands == NULL
        || PyTuple_GET_SIZE(a->operands) != PyTuple_GET_SIZE(b->operands))
    {
        return 0;
    }
    if (--*budget < 0) {
        return TOO_LARGE;
    }
    int verdict = PyObject_RichCompareBool(a->label, b->label, Py_EQ);
    for (Py_ssize_t i = 0; verdict == 1 && i < PyTuple_GET_SIZE(a->operands); i++) {
        verdict = terms_equal(PyTuple_GET_ITEM(a->operands, i),
                              PyTuple_GET_ITEM(b->operands, i), budget);
    }
    return verdict;
}

static PyObject *
term_compare(PyObject *self, PyObject *other, int op)
{
    if ((op != Py_EQ && op != Py_NE) || !PyObject_TypeCheck(other, &Term_Type)) {
        Py_RETURN_NOTIMPLEMENTED;
    }
    int budget = MOST_COMPARED;
    int verdict = terms_equal(self, other, &budget);
    if (verdict == TOO_LARGE) {
        PyObject *answer = PyObject_CallMethod(self, "_equals_throughout", "O", other);
        verdict = answer == NULL ? -1 : answer == Py_True;
        Py_XDECREF(answer);
    }
    return verdict < 0 ? NULL : PyBool_FromLong(verdict == (op == Py_EQ));
}

static int
term_traverse(Term *self, visitproc visit, void *arg)
{
    Py_VISIT(self->operands);
    Py_VISIT(self->label);
    return 0;
}

static void
term_dealloc(Term *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->operands);
    Py_XDECREF(self->label);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef term_members[] = {
    {"operands", T_OBJECT_EX, offsetof(Term, operands), READONLY, NULL},
    {"_label", T_OBJECT_EX, offsetof(Term, label), READONLY, NULL},
    {0},
};

static PyMethodDef term_methods[] = {
    {"_seal", AS_METHOD(term_seal), METH_FASTCALL,
     "_seal($self, operands, label=None, /)\n--\n\n"
     "Finish construction. The label must hash and compare without running "
     "user code."},
    {0},
};

PyTypeObject Term_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_guards._native.TermBase",
    .tp_doc = "A node whose identity is its class, its operands and a label.",
    .tp_basicsize = sizeof(Term),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_hash = (hashfunc)term_hash,
    .tp_richcompare = term_compare,
    .tp_traverse = (traverseproc)term_traverse,
    .tp_dealloc = (destructor)term_dealloc,
    .tp_members = term_members,
    .tp_methods = term_methods,
};
