#include "hook.h"

#include "compat.h"
#include "scopes.h"
#include "stack.h"

static PyObject *evaluate(PyThreadState *tstate, Frame *frame, int throwing);

/* Installing */

static Py_ssize_t users;

/* The evaluator that was there before ours, and that runs every frame that we do not replace. */
static _PyFrameEvalFunction earlier;

/* Whether ours has been installed and not taken out: another tool's may have gone on top since. */
static int linked;

static _PyFrameEvalFunction
installed(void)
{
    return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Main());
}

void
hook_acquire(void)
{
    /* A hook on top of ours may pass frames on to it, so going on top of that would make a cycle. */
    _PyFrameEvalFunction top = installed();
    int covered = linked && top != earlier && top != _PyEval_EvalFrameDefault;
    if (top != evaluate && !covered) {
        earlier = top;
        _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Main(), evaluate);
    }
    linked = 1;
    users++;
}

/* A hook on top of ours stays. Once it has put ours back, the next frame tries this again. */
static void
uninstall(void)
{
    if (installed() == evaluate) {
        _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Main(), earlier);
    }
    linked = installed() != earlier && installed() != _PyEval_EvalFrameDefault;
}

void
hook_release(void)
{
    if (--users == 0) {
        uninstall();
    }
}

/* Skipping */

/* Our slot in each code object. It holds a mark, not a reference, and dies with the code. */
static Py_ssize_t skip_slot = -1;

int
hook_init(void)
{
    if (skip_slot < 0 && (skip_slot = PyUnstable_Eval_RequestCodeExtraIndex(NULL)) < 0) {
        PyErr_SetString(PyExc_ImportError, "other extensions have taken every extra slot of code objects");
        return -1;
    }
    return 0;
}

int
hook_skip(PyObject *code)
{
    if (PyUnstable_Code_SetExtra(code, skip_slot, &skip_slot) < 0) {
        PyErr_NoMemory();
        return -1;
    }
    return 0;
}

static int
is_offered(PyThreadState *tstate, Frame *frame)
{
    PyCodeObject *code = frame_code(frame);
    int is_function = code->co_flags & CO_OPTIMIZED;
    if (!is_function || frame_is_resumed(frame) || is_inside_tracer(tstate)) {
        return 0;
    }
    void *mark = NULL;
    (void)PyUnstable_Code_GetExtra((PyObject *)code, skip_slot, &mark);  /* cannot fail for code */
    return mark == NULL;
}

/* Turning a frame back into a call. Its variables begin with the positional parameters, then the
   keyword-only ones, then *args, then **kwargs. */

/* Return a new tuple, or NULL with an exception set. */
static PyObject *
positional_arguments(Frame *frame)
{
    PyCodeObject *code = frame_code(frame);
    PyObject *const *variables = frame_variables(frame);
    int named = code->co_argcount;
    PyObject *rest = code->co_flags & CO_VARARGS ? variables[named + code->co_kwonlyargcount] : NULL;
    Py_ssize_t count = named + (rest == NULL ? 0 : PyTuple_GET_SIZE(rest));
    PyObject *args = PyTuple_New(count);
    for (Py_ssize_t i = 0; args != NULL && i < count; i++) {
        PyTuple_SET_ITEM(args, i, Py_NewRef(i < named ? variables[i] : PyTuple_GET_ITEM(rest, i - named)));
    }
    return args;
}

/* Return a new dict, or NULL with an exception set. */
static PyObject *
keyword_arguments(Frame *frame)
{
    PyCodeObject *code = frame_code(frame);
    PyObject *const *variables = frame_variables(frame);
    int named = code->co_argcount + code->co_kwonlyargcount;
    PyObject *kwargs = PyDict_New();
    for (int i = code->co_argcount; kwargs != NULL && i < named; i++) {
        if (PyDict_SetItem(kwargs, frame_variable_name(frame, i), variables[i]) < 0) {
            Py_CLEAR(kwargs);
        }
    }
    if (kwargs != NULL && code->co_flags & CO_VARKEYWORDS) {
        PyObject *rest = variables[named + (code->co_flags & CO_VARARGS ? 1 : 0)];
        if (PyDict_Update(kwargs, rest) < 0) {
            Py_CLEAR(kwargs);
        }
    }
    return kwargs;
}

/* Evaluating */

/* Ask the callback about a frame, and run its replacement, if any. Return 0 if it declined.
   Otherwise return 1, with *result a new reference, or NULL with an exception set. */
static int
consult(PyObject *callback, Frame *frame, PyObject **result)
{
    PyObject *args = positional_arguments(frame);
    PyObject *kwargs = args == NULL ? NULL : keyword_arguments(frame);
    PyObject *answer = NULL;
    if (kwargs != NULL) {
        PyObject *call[] = {frame_function(frame), args, kwargs};
        answer = PyObject_Vectorcall(callback, call, 3, NULL);
    }
    int declined = answer == Py_None;
    if (answer != NULL && !declined) {
        *result = PyCallable_Check(answer)
            ? PyObject_Call(answer, args, kwargs)
            : PyErr_Format(PyExc_TypeError, "a frame callback must return None or a callable, not %.100s",
                           Py_TYPE(answer)->tp_name);
    }
    Py_XDECREF(answer);
    Py_XDECREF(kwargs);
    Py_XDECREF(args);
    return !declined;
}

/* As consult, with interception paused. Not inlined: its variables would be paid for at every
   level of a recursion. */
static Py_NO_INLINE int
offer(Frame *frame, PyObject **result)
{
    /* Its scope may be left while it runs. */
    PyObject *callback = Py_NewRef(scopes_callback());
    int handled = 1;
    if (scopes_enter(PAUSE) == 0) {
        handled = consult(callback, frame, result);
        if (scopes_leave(PAUSE) < 0) {
            Py_CLEAR(*result);
            handled = 1;
        }
    }
    Py_DECREF(callback);
    return handled;
}

static inline PyObject *
evaluate_here(PyThreadState *tstate, Frame *frame, int throwing)
{
    PyObject *result = NULL;
    waive_c_recursion(tstate, 1);
    if (scopes_callback() != NULL && is_offered(tstate, frame) && offer(frame, &result)) {
        frame_discard(tstate, frame);
    }
    else {
        result = earlier(tstate, frame, throwing);
    }
    waive_c_recursion(tstate, -1);
    return result;
}

typedef struct {
    PyThreadState *tstate;
    Frame *frame;
    int throwing;
    PyObject *result;  /* strong, or NULL with an exception set */
} Evaluation;

static void
perform(void *argument)
{
    Evaluation *evaluation = argument;
    evaluation->result = evaluate_here(evaluation->tstate, evaluation->frame, evaluation->throwing);
}

static Py_NO_INLINE PyObject *
evaluate_with_room(PyThreadState *tstate, Frame *frame, int throwing)
{
    Evaluation evaluation = {tstate, frame, throwing, NULL};
    if (stack_call_with_room(perform, &evaluation) == 0) {
        return evaluation.result;
    }
    PyErr_SetString(PyExc_RecursionError, "maximum recursion depth exceeded: the C stack is nearly full");
    if (frame_is_resumed(frame)) {
        /* Only the evaluator can finish a generator. */
        return earlier(tstate, frame, 1);
    }
    frame_discard(tstate, frame);
    return NULL;
}

/* The PEP 523 evaluator. Return a new reference, or NULL with an exception set. */
static PyObject *
evaluate(PyThreadState *tstate, Frame *frame, int throwing)
{
    if (users == 0) {
        uninstall();
    }
    return stack_is_deep() ? evaluate_with_room(tstate, frame, throwing) : evaluate_here(tstate, frame, throwing);
}
