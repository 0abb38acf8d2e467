#include "scopes.h"

#include "hook.h"

#ifdef _MSC_VER
#  define _Thread_local __declspec(thread)
#endif

#define THREAD_KEY "sot_hook.thread"

typedef struct {
    PyObject *scopes;  /* strong: a list, innermost last */
    int holds_hook;    /* whether this thread is counted among the hook's users */
} Thread;

/* Borrowed from a capsule in the thread state's dict. CPython clears that dict when a thread ends,
   and for all other threads in the child of a fork, so neither can leave the hook installed. */
static _Thread_local Thread *this_thread;

static void
thread_free(PyObject *capsule)
{
    Thread *thread = PyCapsule_GetPointer(capsule, THREAD_KEY);
    if (this_thread == thread) {
        this_thread = NULL;
    }
    if (thread->holds_hook) {
        hook_release();
    }
    Py_XDECREF(thread->scopes);
    PyMem_Free(thread);
}

/* Set this_thread. Return 0, or -1 with an exception set. */
static int
thread_create(void)
{
    PyObject *owner = PyThreadState_GetDict();
    Thread *thread = owner == NULL ? NULL : PyMem_Calloc(1, sizeof(Thread));
    if (thread == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    PyObject *capsule = PyCapsule_New(thread, THREAD_KEY, thread_free);
    if (capsule == NULL) {
        PyMem_Free(thread);
        return -1;
    }
    thread->scopes = PyList_New(0);
    int status = thread->scopes == NULL ? -1 : PyDict_SetItemString(owner, THREAD_KEY, capsule);
    if (status == 0) {
        this_thread = thread;
    }
    Py_DECREF(capsule);
    return status;
}

static inline Py_ssize_t
depth(void)
{
    return this_thread == NULL ? 0 : PyList_GET_SIZE(this_thread->scopes);
}

/* The index of the innermost entry of a scope, or -1. */
static Py_ssize_t
find(PyObject *scope)
{
    Py_ssize_t index = depth() - 1;
    while (index >= 0 && PyList_GET_ITEM(this_thread->scopes, index) != scope) {
        index--;
    }
    return index;
}

/* Borrowed, or NULL. */
static inline PyObject *
callback_at(Py_ssize_t index)
{
    PyObject *scope = index < 0 ? PAUSE : PyList_GET_ITEM(this_thread->scopes, index);
    return scope == PAUSE ? NULL : ((Intercept *)scope)->callback;
}

/* Any hook slows all Python calls, so a thread holds it only while it has a callback: callbacks and
   replacements themselves run at full speed. */
static void
update_hold(void)
{
    int wanted = scopes_callback() != NULL;
    if (wanted != this_thread->holds_hook) {
        this_thread->holds_hook = wanted;
        if (wanted) {
            hook_acquire();
        }
        else {
            hook_release();
        }
    }
}

int
scopes_enter(PyObject *scope)
{
    if ((this_thread == NULL && thread_create() < 0) || PyList_Append(this_thread->scopes, scope) < 0) {
        return -1;
    }
    update_hold();
    return 0;
}

int
scopes_leave(PyObject *scope)
{
    Py_ssize_t index = find(scope);
    if (index < 0) {
        PyErr_SetString(PyExc_RuntimeError, "this intercept() was not entered in this thread");
        return -1;
    }
    /* The caller's reference keeps the scope alive, so this runs no Python code. */
    if (PyList_SetSlice(this_thread->scopes, index, index + 1, NULL) < 0) {
        return -1;
    }
    update_hold();
    return 0;
}

PyObject *
scopes_callback(void)
{
    return callback_at(depth() - 1);
}

PyObject *
scopes_paused_callback(void)
{
    return callback_at(find(PAUSE) - 1);
}
