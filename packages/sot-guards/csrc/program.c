/* Program: guards and the sources they read, as straight-line code.

   Each source fills the next register, and each guard may end the run. The
   registers belong to the run, so a program is re-entrant, and they are strong
   references, since a step can run code that frees what another has read. */

#include "native.h"

#define REGISTERS_ON_STACK 128
#define AHEAD 64                /* registers that are being prefetched */

struct Program {
    PyObject_HEAD
    PyObject *listing;          /* strong: it owns the steps' payloads */
    Step *steps;
    Py_ssize_t length;
    Step outputs;               /* only its operands are used */
    int register_count;
    PyObject **spare;           /* room for a run's registers, or NULL */
};

/* A large model evicts all that its guards read, and each read depends on the
   one before. But most give the object that they gave in the last run, whose
   address is still in the register. It may be dead, so it is only prefetched,
   with the pointer to its dict that lies before it. */
static inline void
prefetch_stale(const PyObject *stale)
{
    __builtin_prefetch((const char *)((uintptr_t)stale - 24), 1);
    __builtin_prefetch((const char *)((uintptr_t)stale + 31), 1);
}

static int
run_steps(const Program *program, Frame *frame)
{
    const Step *end = program->steps + program->length;
    for (const Step *step = program->steps; step < end; step++) {
        if (step->read != NULL) {
            if (program->register_count > REGISTERS_ON_STACK) {
                prefetch_stale(frame->registers[frame->filled + AHEAD]);
            }
            PyObject *value = step->read(step, frame);
            if (value == NULL) {
                return forgive_exception();
            }
            frame->registers[frame->filled++] = value;
            if (step->identity.holder != NULL
                && !identity_holds(&step->identity, value))
            {
                return 0;
            }
        }
        else {
            int verdict = step->test(step, frame);
            if (verdict <= 0) {
                return verdict < 0 ? forgive_exception() : 0;
            }
        }
    }
    return 1;
}

int
program_run(Program *program, const Call *call, Values *outputs)
{
    PyObject *on_stack[REGISTERS_ON_STACK];
    PyObject **registers = on_stack;
    if (program->register_count > REGISTERS_ON_STACK) {
        /* A large malloc would first tidy all that the last call has freed. */
        registers = program->spare;
        program->spare = NULL;
        if (registers == NULL) {
            registers = PyMem_Calloc(program->register_count + AHEAD,
                                     sizeof(PyObject *));
        }
        if (registers == NULL) {
            PyErr_NoMemory();
            return -1;
        }
    }

    Frame frame = {call, registers, 0};
    int verdict = run_steps(program, &frame);
    if (verdict > 0 && values_gather(outputs, &program->outputs, &frame) < 0) {
        verdict = -1;
    }

    for (int i = frame.filled; i--;) {      /* the last are still cached */
        Py_DECREF(registers[i]);
    }
    if (registers != on_stack) {
        PyMem_Free(program->spare);     /* that of a run within this one */
        program->spare = registers;
    }
    return verdict;
}

static const Operation *
find_operation(const char *name)
{
    const Operation *tables[] = {
        source_operations, guard_operations, tensor_operations,
    };
    for (size_t i = 0; i < Py_ARRAY_LENGTH(tables); i++) {
        for (const Operation *row = tables[i]; row->name != NULL; row++) {
            if (strcmp(row->name, name) == 0) {
                return row;
            }
        }
    }
    PyErr_Format(PyExc_ValueError, "unknown operation '%s'", name);
    return NULL;
}

static int
load_operands(const Program *program, Step *step, PyObject *operands)
{
    Py_ssize_t count = PyTuple_GET_SIZE(operands);
    step->operands = PyMem_New(int, count);
    if (step->operands == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        long index = PyLong_AsLong(PyTuple_GET_ITEM(operands, i));
        if (index == -1 && PyErr_Occurred()) {
            return -1;
        }
        if (index < 0 || index >= program->register_count) {
            PyErr_Format(PyExc_ValueError,
                         "register %ld is read before it is filled", index);
            return -1;
        }
        step->operands[step->count++] = (int)index;
    }
    step->first = count > 0 ? step->operands[0] : 0;
    return 0;
}

/* Everything that the operations take on trust is checked here, once. */
static int
load_step(Program *program, Step *step, PyObject *line)
{
    const char *name;
    PyObject *operands;
    if (!PyTuple_Check(line)) {
        PyErr_SetString(PyExc_TypeError, "an instruction must be a tuple");
        return -1;
    }
    if (!PyArg_ParseTuple(line, "sOnO!:instruction", &name, &step->payload,
                          &step->number, &PyTuple_Type, &operands))
    {
        return -1;
    }
    const Operation *operation = find_operation(name);
    if (operation == NULL || load_operands(program, step, operands) < 0) {
        return -1;
    }
    if ((operation->arity != ANY_ARITY && operation->arity != step->count)
        || (operation->well_formed != NULL && !operation->well_formed(step)))
    {
        PyErr_Format(PyExc_ValueError, "malformed '%s' instruction", name);
        return -1;
    }
    step->read = specialized_reader(step, operation->read);
    step->test = operation->test;
    program->register_count += step->read != NULL;
    return 0;
}

/* Most guards ask which object the step before them has read. Folding those
   into that step saves two fifths of the steps. */
static void
fold_last_step(Program *program)
{
    if (program->length < 2) {
        return;
    }
    Step *guard = &program->steps[program->length - 1], *source = guard - 1;
    Identity identity = identity_of(guard);
    if (identity.holder != NULL && guard->first == program->register_count - 1
        && source->read != NULL && source->identity.holder == NULL)
    {
        source->identity = identity;
        PyMem_Free(guard->operands);
        *guard = (Step){0};
        program->length--;
    }
}

static int
load_listing(Program *program, PyObject *listing, PyObject *outputs)
{
    program->listing = Py_NewRef(listing);
    program->steps = PyMem_Calloc(PyTuple_GET_SIZE(listing), sizeof(Step));
    if (program->steps == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(listing); i++) {
        PyObject *line = PyTuple_GET_ITEM(listing, i);
        if (load_step(program, &program->steps[program->length++], line) < 0) {
            return -1;
        }
        fold_last_step(program);
    }
    return load_operands(program, &program->outputs, outputs);
}

static PyObject *
program_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *names[] = {"listing", "outputs", NULL};
    PyObject *listing, *outputs;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O!O!:Program", names,
                                     &PyTuple_Type, &listing,
                                     &PyTuple_Type, &outputs))
    {
        return NULL;
    }
    Program *self = (Program *)type->tp_alloc(type, 0);
    if (self != NULL && load_listing(self, listing, outputs) < 0) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static int
program_traverse(Program *self, visitproc visit, void *arg)
{
    Py_VISIT(self->listing);
    return 0;
}

static void
program_dealloc(Program *self)
{
    PyObject_GC_UnTrack(self);
    for (Py_ssize_t i = 0; i < self->length; i++) {
        PyMem_Free(self->steps[i].operands);
    }
    PyMem_Free(self->steps);
    PyMem_Free(self->spare);
    PyMem_Free(self->outputs.operands);
    Py_XDECREF(self->listing);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject Program_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_guards._native.Program",
    .tp_doc = "Guards and sources, compiled for the register machine.",
    .tp_basicsize = sizeof(Program),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = program_new,
    .tp_traverse = (traverseproc)program_traverse,
    .tp_dealloc = (destructor)program_dealloc,
};
