/* The frame evaluator, and its place in the interpreter. Call these with the GIL held. */

#ifndef SOT_HOOK_HOOK_H
#define SOT_HOOK_HOOK_H

#include <Python.h>

/* Call once, before the others. Return 0, or -1 with an exception set. */
Py_LOCAL_SYMBOL int hook_init(void);

/* The hook is installed from the first acquire to the last release. Neither can fail. */
Py_LOCAL_SYMBOL void hook_acquire(void);
Py_LOCAL_SYMBOL void hook_release(void);

/* Never offer this code (borrowed) again. Return 0, or -1 with an exception set. */
Py_LOCAL_SYMBOL int hook_skip(PyObject *code);

#endif
