/* Each thread's stack of scopes, whose innermost decides what the thread's callback is. */

#ifndef SOT_HOOK_SCOPES_H
#define SOT_HOOK_SCOPES_H

#include <Python.h>

/* An intercept object: one kind of scope. */
typedef struct {
    PyObject_HEAD
    PyObject *callback;  /* strong; NULL if the scope switches interception off */
} Intercept;

/* The other kind: the hook enters it while a callback or a replacement runs. */
#define PAUSE Py_None

/* Enter a scope (borrowed) in this thread. Return 0, or -1 with an exception set. */
Py_LOCAL_SYMBOL int scopes_enter(PyObject *scope);

/* Leave the innermost entry of a scope (borrowed), which generators and tasks may do out of order.
   Return 0, or -1 with an exception set. Success keeps any pending exception. */
Py_LOCAL_SYMBOL int scopes_leave(PyObject *scope);

/* This thread's callback (borrowed), or NULL. Sets no exception. */
Py_LOCAL_SYMBOL PyObject *scopes_callback(void);

/* The callback that the innermost pause switched off (borrowed), or NULL. Sets no exception. */
Py_LOCAL_SYMBOL PyObject *scopes_paused_callback(void);

#endif
