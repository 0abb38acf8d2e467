/* Keeps recursion under the hook from overflowing the C stack. Call these with the GIL held. */

#ifndef SOT_HOOK_STACK_H
#define SOT_HOOK_STACK_H

#include <Python.h>

/* Whether the next frame should go through stack_call_with_room. */
Py_LOCAL_SYMBOL int stack_is_deep(void);

/* Call function(argument) with room to spare, on a new stack where that is possible.
   Return 0, or -1 if there is no room and it was not called. Sets no exception. */
Py_LOCAL_SYMBOL int stack_call_with_room(void (*function)(void *), void *argument);

#endif
