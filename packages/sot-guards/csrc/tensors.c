/* TensorProbe, and the operations that look at a tensor through one. */

#include "native.h"

#include "dlpack_abi.h"

typedef struct {
    PyObject_HEAD
    PyObject *describe;         /* strong, as are the next two */
    PyObject *exchange_api;     /* a capsule, or None */
    PyObject *exportable;       /* a predicate, or None */
    ViewFunction view;          /* NULL: there is only the slow path */
} TensorProbe;

/* Return 1 with *view filled in, 0 if the C API cannot be used on object,
   or -1. */
static int
probe_view(const TensorProbe *probe, PyObject *object, TensorView *view)
{
    if (probe->view == NULL) {
        return 0;
    }
    if (probe->exportable != Py_None) {
        PyObject *answer = PyObject_CallOneArg(probe->exportable, object);
        if (answer == NULL) {
            return forgive_exception();
        }
        int exportable = answer == Py_True;
        Py_DECREF(answer);
        if (!exportable) {
            return 0;
        }
    }
    if (probe->view(object, view) != 0) {
        return PyErr_Occurred() ? forgive_exception() : 0;
    }
    return view->rank >= 0;
}

/* The dtype and the device, packed into a number each. The usual ones are
   small, since small ints are the quickest to unbox. */

static long long
dtype_code(const TensorView *view)
{
    return (long long)view->type_lanes << 16 | view->type_bits << 8
           | view->type_code;
}

static long long
device_code(const TensorView *view)
{
    return (long long)(uint32_t)view->device_id << 16
           | (uint16_t)view->device_type;
}

/* The payload is (probe, dtype code, device code, *sizes), where a size is an
   int or None. */
enum {PATTERN_PROBE, PATTERN_DTYPE, PATTERN_DEVICE, PATTERN_SIZES};

static int
matches(PyObject *pattern, Py_ssize_t index, long long found)
{
    PyObject *wanted = PyTuple_GET_ITEM(pattern, index);
    return wanted == Py_None || PyLong_AsLongLong(wanted) == found;
}

static int
test_tensor_is(const Step *step, const Frame *frame)
{
    PyObject *pattern = step->payload;
    PyObject *probe = PyTuple_GET_ITEM(pattern, PATTERN_PROBE);
    TensorView view;
    int verdict = probe_view((TensorProbe *)probe, operand(step, frame, 0),
                             &view);
    if (verdict <= 0) {
        return verdict;
    }
    verdict = view.rank == PyTuple_GET_SIZE(pattern) - PATTERN_SIZES
              && matches(pattern, PATTERN_DTYPE, dtype_code(&view))
              && matches(pattern, PATTERN_DEVICE, device_code(&view));
    for (int axis = 0; verdict && axis < view.rank; axis++) {
        verdict = matches(pattern, PATTERN_SIZES + axis, view.shape[axis]);
    }
    return verdict;
}

static PyObject *
described_size(const TensorProbe *probe, PyObject *tensor, Py_ssize_t axis)
{
    PyObject *description = PyObject_CallOneArg(probe->describe, tensor);
    PyObject *shape = description ? PySequence_GetItem(description, 1) : NULL;
    PyObject *size = shape ? PySequence_GetItem(shape, axis) : NULL;
    PyObject *result = size ? PyNumber_Index(size) : NULL;
    Py_XDECREF(size);
    Py_XDECREF(shape);
    Py_XDECREF(description);
    return result;
}

static PyObject *
read_dimension(const Step *step, const Frame *frame)
{
    const TensorProbe *probe = (TensorProbe *)step->payload;
    PyObject *tensor = operand(step, frame, 0);
    TensorView view;
    int viewed = probe_view(probe, tensor, &view);
    if (viewed <= 0) {
        return viewed < 0 ? NULL : described_size(probe, tensor, step->number);
    }
    Py_ssize_t axis = step->number + (step->number < 0 ? view.rank : 0);
    if (axis < 0 || axis >= view.rank) {
        PyErr_SetString(PyExc_IndexError, "no such axis");
        return NULL;
    }
    return PyLong_FromLongLong(view.shape[axis]);
}

static int
holds_probe(const Step *step)
{
    return Py_IS_TYPE(step->payload, &TensorProbe_Type);
}

static int
fits_pattern(PyObject *item)
{
    int overflow = !PyLong_Check(item);
    if (!overflow) {
        (void)PyLong_AsLongLongAndOverflow(item, &overflow);
    }
    return item == Py_None || !overflow;
}

static int
holds_pattern(const Step *step)
{
    PyObject *pattern = step->payload;
    int valid = PyTuple_Check(pattern)
                && PyTuple_GET_SIZE(pattern) >= PATTERN_SIZES
                && Py_IS_TYPE(PyTuple_GET_ITEM(pattern, PATTERN_PROBE),
                              &TensorProbe_Type);
    for (int i = PATTERN_DTYPE; valid && i < PyTuple_GET_SIZE(pattern); i++) {
        valid = fits_pattern(PyTuple_GET_ITEM(pattern, i));
    }
    return valid;
}

const Operation tensor_operations[] = {
    {"dimension", 1, read_dimension, NULL,           holds_probe},
    {"tensor_is", 1, NULL,           test_tensor_is, holds_pattern},
    {0},
};

static PyObject *
probe_codes(TensorProbe *self, PyObject *object)
{
    TensorView view;
    int viewed = probe_view(self, object, &view);
    if (viewed <= 0) {
        return viewed < 0 ? NULL : PyTuple_New(0);
    }
    return Py_BuildValue("LL", dtype_code(&view), device_code(&view));
}

/* A library that speaks no version we know is left to the slow path. */
static int
find_view_function(PyObject *capsule, ViewFunction *view)
{
    const ExchangeApi *api = PyCapsule_GetPointer(capsule,
                                                  EXCHANGE_CAPSULE_NAME);
    if (api == NULL) {
        PyErr_SetString(PyExc_TypeError,
                        "exchange_api must be None or a capsule named '"
                        EXCHANGE_CAPSULE_NAME "'");
        return -1;
    }
    while (api != NULL && api->major != EXCHANGE_MAJOR_VERSION) {
        api = api->older;
    }
    *view = api != NULL ? api->view : NULL;
    return 0;
}

static PyObject *
probe_use(TensorProbe *self, PyObject *exchange_api)
{
    ViewFunction view;
    if (find_view_function(exchange_api, &view) < 0) {
        return NULL;
    }
    if (view == NULL) {
        PyErr_SetString(PyExc_ValueError, "that API cannot view a tensor");
        return NULL;
    }
    self->view = view;
    Py_SETREF(self->exchange_api, Py_NewRef(exchange_api));
    Py_RETURN_NONE;
}

static PyObject *
probe_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *names[] = {"describe", "exchange_api", "exportable", NULL};
    PyObject *describe, *exchange_api = Py_None, *exportable = Py_None;
    ViewFunction view = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|OO:TensorProbe", names,
                                     &describe, &exchange_api, &exportable))
    {
        return NULL;
    }
    if (exchange_api != Py_None
        && find_view_function(exchange_api, &view) < 0)
    {
        return NULL;
    }
    TensorProbe *self = (TensorProbe *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->describe = Py_NewRef(describe);
        self->exchange_api = Py_NewRef(exchange_api);
        self->exportable = Py_NewRef(exportable);
        self->view = view;
    }
    return (PyObject *)self;
}

static int
probe_traverse(TensorProbe *self, visitproc visit, void *arg)
{
    Py_VISIT(self->describe);
    Py_VISIT(self->exchange_api);
    Py_VISIT(self->exportable);
    return 0;
}

static void
probe_dealloc(TensorProbe *self)
{
    PyObject_GC_UnTrack(self);
    Py_DECREF(self->describe);
    Py_DECREF(self->exchange_api);
    Py_DECREF(self->exportable);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef probe_members[] = {
    {"describe", T_OBJECT, offsetof(TensorProbe, describe), READONLY, NULL},
    {0},
};

static PyMethodDef probe_methods[] = {
    {"_codes", AS_METHOD(probe_codes), METH_O,
     "Numbers for the dtype and the device; () if the C API refuses."},
    {"use", AS_METHOD(probe_use), METH_O,
     "Change to another exchange API, which must give the same answers."},
    {0},
};

PyDoc_STRVAR(probe_doc,
"TensorProbe(describe, exchange_api=None, exportable=None)\n--\n\n"
"How to look at the tensors of one library.\n\n"
"describe(tensor) gives (dtype, shape, device). With the library's DLPack C\n"
"exchange capsule, checks run in C instead. If that API is unsafe on some\n"
"tensors, exportable(tensor) must return True for just the others.");

PyTypeObject TensorProbe_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_guards.TensorProbe",
    .tp_doc = probe_doc,
    .tp_basicsize = sizeof(TensorProbe),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = probe_new,
    .tp_traverse = (traverseproc)probe_traverse,
    .tp_dealloc = (destructor)probe_dealloc,
    .tp_members = probe_members,
    .tp_methods = probe_methods,
};
