/* Whether one constant can stand in for another: stricter than ==, for which
   1 equals True, and looser for NaN. constants.py has the reference. */

#include "native.h"

#include <math.h>

/* Each comparison is given two objects of one exact type. */
typedef int (*Comparison)(PyObject *, PyObject *);

static int
same_double(double a, double b)
{
    return a == b ? !signbit(a) == !signbit(b) : isnan(a) && isnan(b);
}

static int
same_float(PyObject *a, PyObject *b)
{
    return same_double(PyFloat_AS_DOUBLE(a), PyFloat_AS_DOUBLE(b));
}

static int
same_complex(PyObject *a, PyObject *b)
{
    Py_complex x = PyComplex_AsCComplex(a), y = PyComplex_AsCComplex(b);
    return same_double(x.real, y.real) && same_double(x.imag, y.imag);
}

static int
same_atom(PyObject *a, PyObject *b)
{
    return PyObject_RichCompareBool(a, b, Py_EQ);
}

static int
same_tuple(PyObject *a, PyObject *b)
{
    if (PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) {
        return 0;
    }
    if (Py_EnterRecursiveCall(" while comparing constants")) {
        return -1;
    }
    int verdict = 1;
    for (Py_ssize_t i = 0; verdict > 0 && i < PyTuple_GET_SIZE(a); i++) {
        verdict = same_value(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i));
    }
    Py_LeaveRecursiveCall();
    return verdict;
}

/* Compare what convert makes of a and of b. */
static int
same_after(PyObject *(*convert)(PyObject *), Comparison compare,
           PyObject *a, PyObject *b)
{
    PyObject *x = convert(a);
    PyObject *y = x == NULL ? NULL : convert(b);
    int verdict = y == NULL ? -1 : compare(x, y);
    Py_XDECREF(x);
    Py_XDECREF(y);
    return verdict;
}

static PyObject *
slice_bounds(PyObject *object)
{
    PySliceObject *slice = (PySliceObject *)object;
    return PyTuple_Pack(3, slice->start, slice->stop, slice->step);
}

static int
same_slice(PyObject *a, PyObject *b)
{
    return same_after(slice_bounds, same_tuple, a, b);
}

static PyObject *
range_bounds(PyObject *range)
{
    PyObject *bounds = PyTuple_New(3);
    for (int i = 0; bounds != NULL && i < 3; i++) {
        PyObject *bound = PyObject_GetAttr(range, bound_names[i]);
        if (bound == NULL) {
            Py_CLEAR(bounds);
            break;
        }
        PyTuple_SET_ITEM(bounds, i, bound);
    }
    return bounds;
}

static int
same_range(PyObject *a, PyObject *b)
{
    return same_after(range_bounds, same_tuple, a, b);
}

/* Pair off the items of two private lists, emptying b. Hashing cannot help,
   as NaNs hash by identity; but equal sets mostly iterate alike, so the last
   item left is nearly always the partner. */
static int
pair_off(PyObject *a, PyObject *b)
{
    for (Py_ssize_t i = PyList_GET_SIZE(a); i-- > 0;) {
        int verdict = 0;
        Py_ssize_t j = PyList_GET_SIZE(b);
        while (verdict == 0 && j-- > 0) {
            verdict = same_value(PyList_GET_ITEM(a, i), PyList_GET_ITEM(b, j));
        }
        if (verdict <= 0) {
            return verdict;
        }
        if (PySequence_DelItem(b, j) < 0) {
            return -1;
        }
    }
    return 1;
}

static int
same_frozenset(PyObject *a, PyObject *b)
{
    if (PySet_GET_SIZE(a) != PySet_GET_SIZE(b)) {
        return 0;
    }
    if (Py_EnterRecursiveCall(" while comparing constants")) {
        return -1;
    }
    int verdict = same_after(PySequence_List, pair_off, a, b);
    Py_LeaveRecursiveCall();
    return verdict;
}

static int
same_object(PyObject *a, PyObject *b)
{
    int verdict = same_atom(a, b);
    /* Only its bytes tell a NumPy scalar's -0.0 from 0.0. */
    if (verdict > 0 && PyObject_CheckBuffer(a)) {
        return same_after(PyBytes_FromObject, same_atom, a, b);
    }
    return verdict;
}

int
same_value(PyObject *value, PyObject *constant)
{
    static const struct {
        PyTypeObject *type;
        Comparison compare;
    } comparisons[] = {
        {&PyLong_Type, same_atom},
        {&PyFloat_Type, same_float},
        {&PyUnicode_Type, same_atom},
        {&PyTuple_Type, same_tuple},
        {&PyBytes_Type, same_atom},
        {&PyComplex_Type, same_complex},
        {&PySlice_Type, same_slice},
        {&PyRange_Type, same_range},
        {&PyFrozenSet_Type, same_frozenset},
    };
    if (value == constant) {
        return 1;
    }
    if (Py_TYPE(value) != Py_TYPE(constant)) {
        return 0;
    }
    for (size_t i = 0; i < Py_ARRAY_LENGTH(comparisons); i++) {
        if (comparisons[i].type == Py_TYPE(value)) {
            return comparisons[i].compare(value, constant);
        }
    }
    return same_object(value, constant);
}
