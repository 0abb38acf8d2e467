/* The operations that fill a register. sources.py states what each means. */

#include "native.h"

static PyObject *
wrong_type(PyObject *object, const char *wanted)
{
    return PyErr_Format(PyExc_TypeError, "expected %s, not %s", wanted,
                        Py_TYPE(object)->tp_name);
}

Py_ssize_t
raw_length(PyObject *container)
{
    if (PyDict_Check(container)) {
        return PyDict_GET_SIZE(container);
    }
    if (PyList_Check(container) || PyTuple_Check(container)) {
        return Py_SIZE(container);
    }
    if (PyUnicode_Check(container)) {
        return PyUnicode_GetLength(container);
    }
    if (PyAnySet_Check(container)) {
        return PySet_GET_SIZE(container);
    }
    if (PyObject_TypeCheck(container, deque_type)) {
        return deque_type->tp_as_sequence->sq_length(container);
    }
    wrong_type(container, "a built-in container");
    return -1;
}

PyObject *
instance_dict(PyObject *object)
{
    /* A class must not be given a dict this way: a static one keeps its own
       elsewhere. */
    if (PyType_Check(object)) {
        return wrong_type(object, "an instance");
    }
    return PyObject_GenericGetDict(object, NULL);
}

static PyObject *
dict_item(PyObject *dict, PyObject *key)
{
    PyObject *value = PyDict_GetItemWithError(dict, key);
    if (value == NULL) {
        return PyErr_Occurred() ? NULL : Py_NewRef(missing);
    }
    return Py_NewRef(value);
}

/* Most dicts that guards read never change, and hashing into hundreds of
   them is a quarter of the cost of a hit. */
static PyObject *
remembered_item(Step *step, PyObject *dict)
{
    uint64_t version = dict_version(dict);
    if (version != 0 && version == step->seen_version) {
        return Py_NewRef(step->seen_item);
    }
    /* If comparing keys changes the dict, this version is never seen again. */
    PyObject *item = dict_item(dict, step->payload);
    if (item != NULL) {
        step->seen_version = version;
        step->seen_item = item;
    }
    return item;
}

static PyObject *
sequence_item(PyObject *sequence, PyObject *key)
{
    int is_array = PyList_Check(sequence) || PyTuple_Check(sequence);
    if (!is_array && !PyObject_TypeCheck(sequence, deque_type)) {
        return wrong_type(sequence, "a list, tuple, deque or dict");
    }
    Py_ssize_t index = PyLong_AsSsize_t(key);
    if (index == -1 && PyErr_Occurred()) {
        if (!PyErr_ExceptionMatches(PyExc_OverflowError)) {
            return NULL;
        }
        PyErr_Clear();
        return Py_NewRef(missing);
    }
    Py_ssize_t length = raw_length(sequence);
    if (index < 0) {
        index += length;
    }
    if (index < 0 || index >= length) {
        return Py_NewRef(missing);
    }
    if (is_array) {
        return Py_NewRef(PySequence_Fast_GET_ITEM(sequence, index));
    }
    return deque_type->tp_as_sequence->sq_item(sequence, index);
}

static PyObject *
read_callee(const Step *Py_UNUSED(step), const Frame *frame)
{
    return Py_NewRef(frame->call->target);
}

static PyObject *
read_argument(const Step *step, const Frame *frame)
{
    if (step->number < 0 || step->number >= frame->call->count) {
        PyErr_SetString(PyExc_IndexError, "no such argument");
        return NULL;
    }
    return Py_NewRef(frame->call->args[step->number]);
}

static PyObject *
read_held(const Step *step, const Frame *Py_UNUSED(frame))
{
    PyObject *object = held_object(step);
    if (object == NULL) {
        PyErr_SetString(PyExc_ReferenceError, "the object has died");
    }
    return Py_XNewRef(object);
}

static PyObject *
read_item(const Step *step, const Frame *frame)
{
    PyObject *base = operand(step, frame, 0);
    if (PyDict_Check(base)) {
        return remembered_item((Step *)step, base);
    }
    return sequence_item(base, step->payload);
}

static PyObject *
read_lookup(const Step *step, const Frame *frame)
{
    PyObject *base = operand(step, frame, 0);
    if (!PyDict_Check(base)) {
        return wrong_type(base, "a dict");
    }
    return dict_item(base, operand(step, frame, 1));
}

/* Borrowed; NULL, with no exception, if the class has no such attribute. A
   class's tag is never reused, and is zeroed if it or a base changes. */
static inline PyObject *
remembered_member(Step *step, PyTypeObject *type)
{
    if (type->tp_version_tag == 0 || type->tp_version_tag != step->seen_version)
    {
        step->seen_item = _PyType_Lookup(type, step->payload);
        step->seen_version = type->tp_version_tag;
    }
    return step->seen_item;
}

static inline PyObject *
generic_attribute(Step *step, PyObject *object)
{
    PyObject *member = remembered_member(step, Py_TYPE(object));
    /* These take precedence over the instance's dict, and nearly every guard
       on an attribute reads one. */
    if (member != NULL && (Py_IS_TYPE(member, &PyGetSetDescr_Type)
                           || Py_IS_TYPE(member, &PyMemberDescr_Type)))
    {
        Py_INCREF(member);      /* a getter may change the class */
        PyObject *value = Py_TYPE(member)->tp_descr_get(
            member, object, (PyObject *)Py_TYPE(object));
        Py_DECREF(member);
        return value;
    }
    return PyObject_GenericGetAttr(object, step->payload);
}

static PyObject *
read_attr(const Step *step, const Frame *frame)
{
    PyObject *value = generic_attribute((Step *)step, operand(step, frame, 0));
    if (value == NULL && PyErr_ExceptionMatches(PyExc_AttributeError)) {
        PyErr_Clear();
        return Py_NewRef(missing);
    }
    return value;
}

/* The step's number is the offset of the attribute in a function. */
static PyObject *
read_function_field(const Step *step, const Frame *frame)
{
    PyObject *base = operand(step, frame, 0);
    if (!PyFunction_Check(base)) {
        return read_attr(step, frame);
    }
    PyObject *value = *(PyObject **)((char *)base + step->number);
    return Py_NewRef(value != NULL ? value : Py_None);
}

/* Each inlined call is guarded on several of these. */
static const struct {
    const char *name;
    Py_ssize_t offset;
} function_fields[] = {
    {"__code__",     offsetof(PyFunctionObject, func_code)},
    {"__globals__",  offsetof(PyFunctionObject, func_globals)},
    {"__builtins__", offsetof(PyFunctionObject, func_builtins)},
    {"__closure__",  offsetof(PyFunctionObject, func_closure)},
    {"__defaults__", offsetof(PyFunctionObject, func_defaults)},
};

Reader
specialized_reader(Step *step, Reader read)
{
    if (read != read_attr) {
        return read;
    }
    for (size_t i = 0; i < Py_ARRAY_LENGTH(function_fields); i++) {
        const char *name = function_fields[i].name;
        if (PyUnicode_CompareWithASCIIString(step->payload, name) == 0) {
            step->number = function_fields[i].offset;
            return read_function_field;
        }
    }
    return read;
}

static PyObject *
read_class_attr(const Step *step, const Frame *frame)
{
    PyObject *base = operand(step, frame, 0);
    if (!PyType_Check(base)) {
        return wrong_type(base, "a class");
    }
    PyObject *value = remembered_member((Step *)step, (PyTypeObject *)base);
    return Py_NewRef(value != NULL ? value : missing);
}

static PyObject *
read_type(const Step *step, const Frame *frame)
{
    return Py_NewRef(Py_TYPE(operand(step, frame, 0)));
}

static PyObject *
read_instance_dict(const Step *step, const Frame *frame)
{
    return instance_dict(operand(step, frame, 0));
}

static PyObject *
read_cell(const Step *step, const Frame *frame)
{
    PyObject *base = operand(step, frame, 0);
    if (!PyCell_Check(base)) {
        return wrong_type(base, "a cell");
    }
    PyObject *value = PyCell_GET(base);
    return Py_NewRef(value != NULL ? value : missing);
}

static PyObject *
read_length(const Step *step, const Frame *frame)
{
    Py_ssize_t length = raw_length(operand(step, frame, 0));
    return length < 0 ? NULL : PyLong_FromSsize_t(length);
}

static PyObject *
read_call(const Step *step, const Frame *frame)
{
    Values args;
    if (values_gather(&args, step, frame) < 0) {
        return NULL;
    }
    return values_call(&args, step->payload);
}

static int
holds_name(const Step *step)
{
    return PyUnicode_CheckExact(step->payload);
}

const Operation source_operations[] = {
    {"callee",        0,         read_callee,        NULL, NULL},
    {"argument",      0,         read_argument,      NULL, NULL},
    {"held",          0,         read_held,          NULL, holds_object},
    {"item",          1,         read_item,          NULL, NULL},
    {"lookup",        2,         read_lookup,        NULL, NULL},
    {"attr",          1,         read_attr,          NULL, holds_name},
    {"class_attr",    1,         read_class_attr,    NULL, holds_name},
    {"type",          1,         read_type,          NULL, NULL},
    {"instance_dict", 1,         read_instance_dict, NULL, NULL},
    {"cell",          1,         read_cell,          NULL, NULL},
    {"length",        1,         read_length,        NULL, NULL},
    {"call",          ANY_ARITY, read_call,          NULL, NULL},
    {0},
};
