/* Everything that differs between versions of CPython. */

#ifndef SOT_GUARDS_COMPAT_H
#define SOT_GUARDS_COMPAT_H

#if PY_VERSION_HEX < 0x030B0000 || PY_VERSION_HEX >= 0x030E0000
#error "sot-guards supports CPython 3.11, 3.12 and 3.13"
#endif
#ifdef Py_GIL_DISABLED
#error "sot-guards needs the GIL"
#endif

/* Borrowed; NULL, with no exception, if the object has died. */
static inline PyObject *
weak_referent(PyObject *reference)
{
#if PY_VERSION_HEX >= 0x030D0000
    PyObject *object = NULL;
    (void)PyWeakref_GetRef(reference, &object);
    Py_XDECREF(object);         /* it was alive, so it has another owner */
    return object;
#else
    PyObject *object = PyWeakref_GET_OBJECT(reference);
    return object == Py_None ? NULL : object;
#endif
}

/* A number that no other dict has, and that changes with this one's items;
   or 0, where there is none. In 3.13 the tag misses writes to attributes. */
static inline uint64_t
dict_version(PyObject *dict)
{
#if PY_VERSION_HEX >= 0x030D0000
    (void)dict;
    return 0;
#else
    _Py_COMP_DIAG_PUSH
    _Py_COMP_DIAG_IGNORE_DEPR_DECLS
    return ((PyDictObject *)dict)->ma_version_tag;
    _Py_COMP_DIAG_POP
#endif
}

/* How many more Python frames the recursion limit allows. */
static inline int
frames_remaining(void)
{
#if PY_VERSION_HEX >= 0x030C0000
    return PyThreadState_Get()->py_recursion_remaining;
#else
    return PyThreadState_Get()->recursion_remaining;
#endif
}

static inline void
extend_recursion_limit(PyThreadState *tstate, int frames)
{
#if PY_VERSION_HEX >= 0x030C0000
    tstate->py_recursion_remaining += frames;
#else
    tstate->recursion_remaining += frames;
#endif
}

/* From 3.12, entering the interpreter from C is charged to a fixed budget
   that sys.setrecursionlimit does not change. Add to it the cost of that
   many entries. */
static inline void
extend_c_recursion_budget(int entries)
{
#if PY_VERSION_HEX >= 0x030C0000
    PyThreadState_Get()->c_recursion_remaining += 2 * entries;
#else
    (void)entries;
#endif
}

/* Clear the exception that is set, and return it: a new reference. */
static inline PyObject *
take_exception(void)
{
#if PY_VERSION_HEX >= 0x030C0000
    return PyErr_GetRaisedException();
#else
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyException_SetTraceback(error, traceback != NULL ? traceback : Py_None);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
#endif
}

/* The reverse. This steals error, and leaves its context as it is. */
static inline void
restore_exception(PyObject *error)
{
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), error,
                  PyException_GetTraceback(error));
}

static inline bool
is_finalizing(void)
{
#if PY_VERSION_HEX >= 0x030D0000
    return Py_IsFinalizing();
#else
    return _Py_IsFinalizing();
#endif
}

/* Every use of the internal headers, which only interrupts.c asks for. */
#ifdef Py_BUILD_CORE

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#pragma GCC diagnostic pop

/* Where the runtime keeps the id of the thread that handles signals. */
static inline unsigned long *
main_thread_id(void)
{
    return &_PyRuntime.main_thread;
}

static inline unsigned long
gil_switch_count(void)
{
#if PY_VERSION_HEX >= 0x030C0000
    return PyInterpreterState_Get()->ceval.gil->switch_number;
#else
    return _PyRuntime.ceval.gil.switch_number;
#endif
}

#endif

#endif
