/* All that differs between the supported versions of CPython, and every use of its internal headers. */

#ifndef SOT_HOOK_COMPAT_H
#define SOT_HOOK_COMPAT_H

#include <Python.h>

#if PY_VERSION_HEX < 0x030B0000 || PY_VERSION_HEX >= 0x030E0000 || defined(Py_GIL_DISABLED)
#  error "sot-hook needs CPython 3.11, 3.12 or 3.13, with the GIL"
#endif

#ifdef __GNUC__
#  pragma GCC diagnostic push
#  pragma GCC diagnostic ignored "-Wunused-parameter"
#endif
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#ifdef __GNUC__
#  pragma GCC diagnostic pop
#endif

typedef struct _PyInterpreterFrame Frame;

#if PY_VERSION_HEX < 0x030C0000
#  define PyUnstable_Eval_RequestCodeExtraIndex _PyEval_RequestCodeExtraIndex
#  define PyUnstable_Code_GetExtra _PyCode_GetExtra
#  define PyUnstable_Code_SetExtra _PyCode_SetExtra
#elif PY_VERSION_HEX >= 0x030D0000
/* Exported, but declared in a header that only the core can include. */
PyAPI_FUNC(void) _PyEval_FrameClearAndPop(PyThreadState *, Frame *);
#endif

/* Borrowed. */
static inline PyCodeObject *
frame_code(Frame *frame)
{
#if PY_VERSION_HEX >= 0x030D0000
    return _PyFrame_GetCode(frame);
#else
    return frame->f_code;
#endif
}

/* Borrowed. */
static inline PyObject *
frame_function(Frame *frame)
{
#if PY_VERSION_HEX >= 0x030C0000
    return frame->f_funcobj;
#else
    return (PyObject *)frame->f_func;
#endif
}

/* The frame's variables, parameters first (borrowed). Until it starts, none is wrapped in a cell. */
static inline PyObject *const *
frame_variables(Frame *frame)
{
    return frame->localsplus;
}

/* The name of one of those variables (borrowed). */
static inline PyObject *
frame_variable_name(Frame *frame, int index)
{
    return PyTuple_GET_ITEM(frame_code(frame)->co_localsplusnames, index);
}

/* Any frame that the hook receives is either a generator's, or has yet to start. */
static inline int
frame_is_resumed(Frame *frame)
{
    return frame->owner == FRAME_OWNED_BY_GENERATOR;
}

/* Release a frame that will never start. Keeps any pending exception. */
static inline void
frame_discard(PyThreadState *tstate, Frame *frame)
{
#if PY_VERSION_HEX >= 0x030D0000
    _PyEval_FrameClearAndPop(tstate, frame);
#elif PY_VERSION_HEX >= 0x030C0000
    /* Only the evaluator can pop a frame here. Thrown into before its first instruction, it runs
       nothing and unwinds at once. Tracing is paused so that no profiler sees it. */
    PyObject *pending = PyErr_GetRaisedException();
    PyThreadState_EnterTracing(tstate);
    PyErr_SetNone(PyExc_GeneratorExit);
    _PyEval_EvalFrameDefault(tstate, frame, 1);
    PyErr_SetRaisedException(pending);
    PyThreadState_LeaveTracing(tstate);
#else
    /* The caller pops it. */
    (void)tstate;
    (void)frame;
#endif
}

/* Under a hook each Python call enters the evaluator anew, and since 3.12 that is charged to a fixed
   allowance of C recursion, which would end a recursion at 748 calls. The hook measures the real
   stack instead, so it waives the charge: calls is 1 before a frame, and -1 after it. */
static inline void
waive_c_recursion(PyThreadState *tstate, int calls)
{
#if PY_VERSION_HEX >= 0x030C0000
    const int charge_per_call = 2;
    tstate->c_recursion_remaining += charge_per_call * calls;
#else
    (void)tstate;
    (void)calls;
#endif
}

/* Whether a debugger's or a profiler's own function is running. */
static inline int
is_inside_tracer(PyThreadState *tstate)
{
    return tstate->tracing != 0;
}

#endif
