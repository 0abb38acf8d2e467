/* What the files of sot_guards._native share.

   Unless a comment says otherwise, pointer arguments are borrowed, a returned
   object is a new reference, and NULL or -1 means that an exception is set.

   Types whose fields never change have no tp_clear, like tuple: any cycle
   through them also runs through a list or a dict, which the collector can
   break. So their fields are never NULL while they can be reached. */

#ifndef SOT_GUARDS_NATIVE_H
#define SOT_GUARDS_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <structmember.h>

#include "compat.h"

#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* module.c. These references last as long as the process. */

extern PyObject *missing;
extern PyObject *declined;
extern PyTypeObject *deque_type;

/* Interned, so that CPython's cache of type attributes knows them again. */
extern PyObject *bound_names[3];        /* start, stop and step */

/* One call, as vectorcall passes it. All references are borrowed. */
typedef struct {
    PyObject *target;
    PyObject *const *args;
    size_t nargsf;
    PyObject *keywords;         /* a tuple of names, or NULL */
    Py_ssize_t count;           /* positional and keyword arguments */
} Call;

static inline PyObject *
call_arguments(const Call *call)
{
    PyObject *tuple = PyTuple_New(call->count);
    for (Py_ssize_t i = 0; tuple != NULL && i < call->count; i++) {
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(call->args[i]));
    }
    return tuple;
}

/* Swallow the exception that is set and return 0, unless it is one that must
   reach the caller, such as KeyboardInterrupt. */
static inline int
forgive_exception(void)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception)) {
        return -1;
    }
    PyErr_Clear();
    return 0;
}

/* Strong references to pass to a function: a few in place, more on the heap.
   items[-1] is spare, as PY_VECTORCALL_ARGUMENTS_OFFSET asks. */
typedef struct {
    PyObject **items;
    Py_ssize_t count;
    PyObject *in_place[1 + 12];
} Values;

static inline int
values_reserve(Values *values, Py_ssize_t count)
{
    PyObject **block = values->in_place;
    if (count >= (Py_ssize_t)Py_ARRAY_LENGTH(values->in_place)) {
        block = PyMem_New(PyObject *, count + 1);
        if (block == NULL) {
            PyErr_NoMemory();
            return -1;
        }
    }
    values->items = block + 1;
    values->count = 0;
    return 0;
}

static inline void
values_release(Values *values)
{
    for (Py_ssize_t i = 0; i < values->count; i++) {
        Py_DECREF(values->items[i]);
    }
    if (values->items - 1 != values->in_place) {
        PyMem_Free(values->items - 1);
    }
}

/* Call function with values, and release them. */
static inline PyObject *
values_call(Values *values, PyObject *function)
{
    size_t nargsf = (size_t)values->count | PY_VECTORCALL_ARGUMENTS_OFFSET;
    PyObject *result = PyObject_Vectorcall(function, values->items, nargsf,
                                           NULL);
    values_release(values);
    return result;
}

/* program.c: the register machine. */

typedef struct Step Step;

/* One run of a program. */
typedef struct {
    const Call *call;
    PyObject **registers;       /* strong references, up to filled */
    int filled;
} Frame;

/* A source gives the value of the next register. A guard gives 1 or 0. */
typedef PyObject *(*Reader)(const Step *, const Frame *);
typedef int (*Tester)(const Step *, const Frame *);

/* That a value, or its type, is or is not an object that the program holds. */
typedef struct {
    PyObject *holder;           /* borrowed: the object, or a weak reference */
    bool is_weak;
    bool of_type;
    bool wanted;
} Identity;

struct Step {
    Reader read;                /* exactly one of read and test is set */
    Tester test;
    PyObject *payload;          /* borrowed from the program's listing */
    Py_ssize_t number;
    int *operands;              /* registers that earlier steps have filled */
    int count;
    int first;                  /* operands[0], without the indirection */
    Identity identity;          /* a guard on what is read, if it has a holder */
    uint64_t seen_version;      /* of the dict or class last read */
    PyObject *seen_item;        /* borrowed from it, at that version only */
};

#define ANY_ARITY (-1)

typedef struct {
    const char *name;           /* NULL ends a table */
    int arity;
    Reader read;
    Tester test;
    int (*well_formed)(const Step *);   /* NULL: any payload will do */
} Operation;

typedef struct Program Program;
extern PyTypeObject Program_Type;
extern PyTypeObject Term_Type;

/* Return 1 if the guards accept call, 0 if not, or -1.
   After 1, the caller must release *outputs. */
int program_run(Program *program, const Call *call, Values *outputs);

/* Borrowed from the frame. */
static inline PyObject *
operand(const Step *step, const Frame *frame, int index)
{
    return frame->registers[index == 0 ? step->first : step->operands[index]];
}

/* Fill *values, which the caller must release, with the step's operands. */
static inline int
values_gather(Values *values, const Step *step, const Frame *frame)
{
    if (values_reserve(values, step->count) < 0) {
        return -1;
    }
    for (int i = 0; i < step->count; i++) {
        values->items[i] = Py_NewRef(operand(step, frame, i));
    }
    values->count = step->count;
    return 0;
}

/* Some steps hold an object: as the payload itself or, if number is set,
   through it as a weak reference. Borrowed; NULL, with no exception, if the
   object has died. */
static inline PyObject *
held_object(const Step *step)
{
    return step->number ? weak_referent(step->payload) : step->payload;
}

static inline int
holds_object(const Step *step)
{
    return !step->number || PyWeakref_CheckRef(step->payload);
}

static inline bool
identity_holds(const Identity *identity, PyObject *value)
{
    PyObject *subject = identity->of_type ? (PyObject *)Py_TYPE(value) : value;
    PyObject *object = identity->is_weak ? weak_referent(identity->holder)
                                         : identity->holder;
    return (subject == object) == identity->wanted;
}

/* sources.c, guards.c and tensors.c: the operations. */

extern const Operation source_operations[];
extern const Operation guard_operations[];
extern const Operation tensor_operations[];
extern PyTypeObject TensorProbe_Type;

/* What a guard tests; with a NULL holder, if it tests something else. */
Identity identity_of(const Step *guard);

/* The quickest reader for a step whose operation is read. */
Reader specialized_reader(Step *step, Reader read);

Py_ssize_t raw_length(PyObject *container);
PyObject *instance_dict(PyObject *object);

/* constants.c. Return 1 if value can replace constant, 0 if not, or -1. */
int same_value(PyObject *value, PyObject *constant);

/* entry.c and table.c. All references in these structs are strong. */

/* What must match by identity before an entry's guards are tried. */
typedef struct {
    PyObject *context;
    PyObject *options;
} Scope;

typedef struct {
    PyObject_HEAD
    Scope scope;
    Py_ssize_t count;
    PyObject *keywords;
    PyObject *function;         /* None: leave the call alone */
    Program *program;
    Program *shortcut;          /* replaces program after a streak of hits */
    Py_ssize_t shortcut_after;
    Py_ssize_t streak;
    PyObject *audit;            /* None, or told each verdict of program */
    Program *precheck;          /* NULL, or a few of the guards, tried first */
    bool was_hit;
} Entry;

typedef struct {
    PyObject_HEAD
    PyObject *entries;          /* a list, most recently hit first */
    PyObject *full_in;          /* the context that found it full, or NULL */
    Py_ssize_t additions;       /* of entries, ever */
    Py_ssize_t unused;          /* translations since an entry's first hit */
    Py_ssize_t misses_to_skip;  /* an entry's first hit zeroes this too */
} Table;

extern PyTypeObject Entry_Type;
extern PyTypeObject Table_Type;

/* Return 1 on a hit, 0 on a miss, or -1. After 1, the caller must release
   *inputs and, for table_find, owns *found. */
int entry_accepts(Entry *entry, const Scope *scope, const Call *call,
                  Values *inputs);
int table_find(Table *table, const Scope *scope, const Call *call,
               Entry **found, Values *inputs);

/* cache.c, tailcall.c and dispatcher.c. All references are strong. */

typedef struct {
    PyObject_HEAD
    PyObject *variable;         /* a ContextVar, or NULL */
    Py_ssize_t hit_count;
} Cache;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    Cache *cache;
    PyObject *target;
    Table *table;
    PyObject *options;
    PyObject *dict;
    PyObject *weakrefs;
} Dispatcher;

typedef struct {
    PyObject_HEAD
    Dispatcher *dispatcher;
    PyObject *args;
} TailCall;

extern PyTypeObject Cache_Type;
extern PyTypeObject Dispatcher_Type;
extern PyTypeObject TailCall_Type;

/* Run call from the dispatcher's table, or ask the cache's Python side.
   The result is the sentinel declined if the target should run instead. */
PyObject *cache_serve(Dispatcher *dispatcher, const Call *call);

/* interrupts.c: a dispatcher holds back Ctrl-C and its kin. */

int interrupts_init(PyObject *module);

/* Return whether they were held already, for interrupts_release. */
bool interrupts_hold(void);

/* This steals result, which may be NULL, and returns it; or if an interrupt
   has arrived, raises that instead. */
PyObject *interrupts_release(bool was_holding, PyObject *result);

/* Run the handlers of signals that have arrived, and keep what they raise. */
bool interrupts_pending(void);

/* stack.c: recursion through dispatchers uses the C stack. */

/* Return a token for stack_leave, or -1 with RecursionError set. */
int stack_enter(void);
void stack_leave(int token);

#endif
