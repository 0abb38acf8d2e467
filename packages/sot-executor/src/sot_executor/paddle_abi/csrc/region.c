/* Calling a compiled program on Paddle's tensors. */

#include "native.h"

#define WORK_WORTH_THE_GIL (1 << 20)    /* some tens of microseconds */
#define OUT_OF_MEMORY 2                 /* a status that run() may give */

/* tensors.py packs this, a word for each field. */
typedef struct {
    int (*run)(char **buffers, const int64_t *sizes);
    int (*measure)(const int64_t *sizes, int64_t *measured);    /* or NULL */
    Pool pool;
    int64_t must_run;       /* nothing can be replayed in its place */
    int64_t sizes, floats, tensors, outputs, measured;  /* how many of each */
    int64_t strides, strided;   /* the sizes and buffers that tensors add */
    Operand operands[];     /* for the tensors and the outputs; and then, if
                               there is no measure(), what it would give */
} Program;

static long long runs;      /* guarded by the GIL */

/* Owned for ever: paddle.profiler is on while profiler_state[profiler_key] is
   True, and begin_event(name) then gives an event. */
static PyObject *profiler_state, *profiler_key, *begin_event;

/* Return 1, or 0 if a scalar is unfit, perhaps with an exception set. */
static int
read_scalars(const Program *program, PyObject *const *args, int64_t *sizes,
             double *floats, char **buffers)
{
    for (int64_t i = 0; i < program->sizes; i++) {
        sizes[i] = PyLong_AsLongLong(*args++);
        if (sizes[i] > LARGEST_SIZE || sizes[i] < -LARGEST_SIZE
            || PyErr_Occurred())
        {
            return 0;
        }
    }
    for (int64_t i = 0; i < program->floats; i++) {
        floats[i] = PyFloat_AsDouble(*args++);
        buffers[i] = (char *)&floats[i];
        if (PyErr_Occurred()) {
            return 0;
        }
    }
    return 1;
}

/* Return 1, or 0 if a tensor is unfit. */
static int
read_strides(const Program *program, PyObject *const *tensors, int64_t *sizes)
{
    for (int64_t i = 0; program->strides && sizes && i < program->tensors; i++)
    {
        if (program->operands[i].free) {
            sizes = read_free_strides(tensors[i], &program->operands[i], sizes);
        }
    }
    return sizes != NULL;
}

/* An optimizer updates hundreds of tensors, and each is compared with all. */
VECTORISED static int
overlaps_another(const Span *spans, int64_t count, int64_t which)
{
    intptr_t start = (intptr_t)spans[which].start;
    intptr_t end = (intptr_t)spans[which].end;
    int64_t overlaps = 0;
    for (int64_t i = 0; i < count; i++) {
        overlaps += ((intptr_t)spans[i].start < end)
                    & (start < (intptr_t)spans[i].end);
    }
    return overlaps > 1;
}

/* Return a new tuple of new tensors, which own the buffers. */
static PyObject *
new_outputs(const Program *program, const int64_t *shape, char **buffers)
{
    const Operand *output = program->operands + program->tensors;
    PyObject *outputs = PyTuple_New(program->outputs);
    for (int64_t i = 0; outputs && i < program->outputs; i++, output++) {
        PyObject *tensor = new_tensor(&program->pool, output->dtype,
                                      output->itemsize, output->rank, shape,
                                      &buffers[i]);
        PyTuple_SET_ITEM(outputs, i, tensor);
        if (tensor == NULL) {
            Py_CLEAR(outputs);
        }
        shape += output->rank;
    }
    return outputs;
}

/* Return a new tuple, or NULL: with no exception if the arguments are unfit.
   All memory is found and all checks are made before the first write. */
static PyObject *
run(const Program *program, PyObject *const *args, Counter **uses)
{
    int64_t count = program->tensors;
    int64_t sizes[program->sizes + program->strides + 1];
    int64_t measured[program->measured];
    double floats[program->floats + 1];
    char *buffers[program->floats + count + program->strided
                  + program->outputs + 1];
    char **data = buffers + program->floats;
    Span spans[count + 1];
    PyObject *const *tensors = args + program->sizes + program->floats;
    if (!read_scalars(program, args, sizes, floats, buffers)
        || !read_strides(program, tensors, sizes + program->sizes)
        || (program->measure && program->measure(sizes, measured) != 0))
    {
        return NULL;
    }
    const Operand *operands = program->operands;
    const int64_t *shape = program->measure
        ? measured : (const int64_t *)(operands + count + program->outputs);
    int is_long = shape[program->measured - 1] > WORK_WORTH_THE_GIL;

    for (int64_t i = 0; i < count; shape += operands[i++].rank) {
        uses[i] = hold_argument(tensors[i], &operands[i], shape,
                                &program->pool, data++, &spans[i]);
        if (uses[i] == NULL) {
            return NULL;
        }
        if (operands[i].is_strided) {
            *data = data[-1];
            data++, shape++;
        }
    }
    for (int64_t i = 0; i < count; i++) {
        if (operands[i].is_updated && overlaps_another(spans, count, i)) {
            return NULL;
        }
    }
    PyObject *outputs = new_outputs(program, shape, data);
    if (outputs == NULL) {
        return NULL;
    }
    PyThreadState *thread = is_long ? PyEval_SaveThread() : NULL;
    int status = program->run(buffers, sizes);
    if (thread != NULL) {
        PyEval_RestoreThread(thread);
    }
    if (status == 0) {
        runs++;
        return outputs;
    }
    Py_DECREF(outputs);
    return status == OUT_OF_MEMORY ? PyErr_NoMemory() : NULL;
}

/* The caller's reference to the function keeps self, and so the machine code,
   until the call is over. */
static PyObject *
call(PyObject *self, PyObject *const *args, Py_ssize_t nargs)
{
    const Program *program =
        (const Program *)PyBytes_AS_STRING(PyTuple_GET_ITEM(self, 0));
    if (nargs != program->sizes + program->floats + program->tensors) {
        Py_RETURN_NONE;
    }
    PyObject *event = NULL;                 /* owned; it ends when it dies */
    if (PyDict_GetItem(profiler_state, profiler_key) == Py_True) {
        event = PyObject_CallOneArg(begin_event, PyTuple_GET_ITEM(self, 2));
        PyErr_Clear();
    }
    Counter *uses[program->tensors + 1];    /* owned, up to the first NULL */
    memset(uses, 0, sizeof(uses));
    PyObject *outputs = run(program, args, uses);
    if (outputs == NULL
        && !(program->must_run && PyErr_ExceptionMatches(PyExc_MemoryError)))
    {
        PyErr_Clear();
        outputs = Py_NewRef(Py_None);
    }
    for (Counter **use = uses; *use != NULL; use++) {
        drop_use(*use);
    }
    Py_XDECREF(event);
    return outputs;
}

static PyObject *
bind(PyObject *Py_UNUSED(module), PyObject *args)
{
    static PyMethodDef method = {"region", (PyCFunction)(void (*)(void))call,
                                 METH_FASTCALL, NULL};
    PyObject *program, *owner, *name;
    if (!PyArg_ParseTuple(args, "SOO", &program, &owner, &name)) {
        return NULL;
    }
    /* The collector would unload the code of a function in a cycle before it
       ran finalizers that may call it. The owner is in no cycle itself. */
    PyObject *self = PyTuple_Pack(3, program, owner, name);
    if (self == NULL) {
        return NULL;
    }
    PyObject_GC_UnTrack(self);
    Py_SETREF(self, PyCFunction_New(&method, self));
    return self;
}

static PyObject *
watch_profiler(PyObject *Py_UNUSED(module), PyObject *args)
{
    if (!PyArg_ParseTuple(args, "O!UO", &PyDict_Type, &profiler_state,
                          &profiler_key, &begin_event))
    {
        return NULL;
    }
    Py_INCREF(args);    /* which holds the three */
    Py_RETURN_NONE;
}

static PyObject *
count_runs(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromLongLong(runs);
}

static PyObject *
reset_runs(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    runs = 0;
    Py_RETURN_NONE;
}

PyMethodDef region_functions[] = {
    {"bind", bind, METH_VARARGS, NULL},
    {"watch_profiler", watch_profiler, METH_VARARGS, NULL},
    {"native_runs", count_runs, METH_NOARGS, NULL},
    {"reset_native_runs", reset_runs, METH_NOARGS, NULL},
    {0},
};
