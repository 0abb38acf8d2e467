/* The operations that may end a run. guards.py states what each means. */

#include "native.h"

/* Up to this many comparisons are cheaper than building a hash set. */
#define FEW_PAIRS 128

static int
test_is(const Step *step, const Frame *frame)
{
    return operand(step, frame, 0) == held_object(step);
}

static int
test_is_not(const Step *step, const Frame *frame)
{
    return operand(step, frame, 0) != held_object(step);
}

static int
test_type_is(const Step *step, const Frame *frame)
{
    return (PyObject *)Py_TYPE(operand(step, frame, 0)) == held_object(step);
}

Identity
identity_of(const Step *guard)
{
    Tester test = guard->test;
    if (test != test_is && test != test_is_not && test != test_type_is) {
        return (Identity){0};
    }
    return (Identity){
        .holder = guard->payload,
        .is_weak = guard->number != 0,
        .of_type = test == test_type_is,
        .wanted = test != test_is_not,
    };
}

static int
test_equals(const Step *step, const Frame *frame)
{
    return same_value(operand(step, frame, 0), step->payload);
}

static int
test_same(const Step *step, const Frame *frame)
{
    return operand(step, frame, 0) == operand(step, frame, 1);
}

static int
test_length_is(const Step *step, const Frame *frame)
{
    Py_ssize_t length = raw_length(operand(step, frame, 0));
    return length < 0 ? -1 : length == step->number;
}

static int
test_satisfies(const Step *step, const Frame *frame)
{
    PyObject *answer = PyObject_CallOneArg(step->payload,
                                           operand(step, frame, 0));
    if (answer == NULL) {
        return -1;
    }
    int verdict = PyObject_IsTrue(answer);
    Py_DECREF(answer);
    return verdict;
}

/* The first step->number operands are the group, and the rest the others. */

static int
distinct_by_pairs(const Step *step, const Frame *frame)
{
    for (int i = 0; i < step->number; i++) {
        for (int j = i + 1; j < step->count; j++) {
            if (operand(step, frame, i) == operand(step, frame, j)) {
                return 0;
            }
        }
    }
    return 1;
}

static int
distinct_by_hashing(const Step *step, const Frame *frame)
{
    int bits = 4;
    while (((Py_ssize_t)1 << bits) < 4 * step->number) {
        bits++;
    }
    size_t mask = ((size_t)1 << bits) - 1;
    PyObject **group = PyMem_Calloc(mask + 1, sizeof(PyObject *));
    if (group == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    int verdict = 1;
    for (int i = 0; verdict && i < step->count; i++) {
        PyObject *object = operand(step, frame, i);
        /* Fibonacci hashing: addresses are too regular to use as they are. */
        uint64_t mixed = (uintptr_t)object * UINT64_C(0x9E3779B97F4A7C15);
        size_t slot = (size_t)(mixed >> (64 - bits));
        while (group[slot] != NULL && group[slot] != object) {
            slot = (slot + 1) & mask;
        }
        verdict = group[slot] == NULL;
        if (i < step->number) {
            group[slot] = object;
        }
    }
    PyMem_Free(group);
    return verdict;
}

static int
test_distinct(const Step *step, const Frame *frame)
{
    if (step->number * step->count <= FEW_PAIRS) {
        return distinct_by_pairs(step, frame);
    }
    return distinct_by_hashing(step, frame);
}

static int
dict_keys_are(PyObject *dict, PyObject *keys)
{
    Py_ssize_t position = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(keys); i++) {
        PyObject *key;
        if (!PyDict_Next(dict, &position, &key, NULL)) {
            return 0;
        }
        Py_INCREF(key);         /* a comparison may empty the dict */
        int verdict = same_value(key, PyTuple_GET_ITEM(keys, i));
        Py_DECREF(key);
        if (verdict <= 0) {
            return verdict;
        }
    }
    return 1;
}

/* An OrderedDict keeps its order in a linked list of its own. */
static int
ordered_keys_are(PyObject *dict, PyObject *keys)
{
    PyObject *iterator = PyODict_Type.tp_iter(dict);
    if (iterator == NULL) {
        return -1;
    }
    int verdict = 1;
    for (Py_ssize_t i = 0; verdict > 0 && i < PyTuple_GET_SIZE(keys); i++) {
        PyObject *key = PyIter_Next(iterator);
        if (key == NULL) {
            verdict = PyErr_Occurred() ? -1 : 0;
            break;
        }
        verdict = same_value(key, PyTuple_GET_ITEM(keys, i));
        Py_DECREF(key);
    }
    Py_DECREF(iterator);
    return verdict;
}

static int
test_keys_are(const Step *step, const Frame *frame)
{
    PyObject *dict = operand(step, frame, 0);
    Py_ssize_t count = PyTuple_GET_SIZE(step->payload);
    if (!PyDict_Check(dict) || PyDict_GET_SIZE(dict) != count) {
        return 0;
    }
    /* Fewer than two keys have only one order. */
    if (count > 1 && !PyDict_CheckExact(dict) && PyODict_Check(dict)) {
        return ordered_keys_are(dict, step->payload);
    }
    return dict_keys_are(dict, step->payload);
}

static int
holds_group(const Step *step)
{
    return 0 <= step->number && step->number <= step->count;
}

static int
holds_keys(const Step *step)
{
    return PyTuple_Check(step->payload);
}

const Operation guard_operations[] = {
    {"is",        1,         NULL, test_is,        holds_object},
    {"is_not",    1,         NULL, test_is_not,    holds_object},
    {"type_is",   1,         NULL, test_type_is,   holds_object},
    {"equals",    1,         NULL, test_equals,    NULL},
    {"same",      2,         NULL, test_same,      NULL},
    {"distinct",  ANY_ARITY, NULL, test_distinct,  holds_group},
    {"length_is", 1,         NULL, test_length_is, NULL},
    {"keys_are",  1,         NULL, test_keys_are,  holds_keys},
    {"satisfies", 1,         NULL, test_satisfies, NULL},
    {0},
};
