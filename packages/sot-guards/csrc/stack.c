/* A Python function calls another without using the C stack, but a call
   through a dispatcher uses it. CPython's own counters are wrong about that in
   both directions: 3.11 overflows the stack under a high recursion limit, and
   3.12 gives up at a depth of 750. So measure the stack itself. */

#include "native.h"

#if defined(__linux__) || defined(__APPLE__)
#include <pthread.h>
#endif

/* Left for the deepest callee, and for raising the error. */
#define MAX_RESERVE (512 * 1024)

enum {COUNTED, MEASURED, CREDITED};

/* This thread's stack, which grows down towards low. */
typedef struct {
    uintptr_t low;
    size_t size;                /* 0 if the system does not tell */
    int probed;
} Stack;

static _Thread_local Stack this_thread;

static Stack
probe_stack(void)
{
    Stack stack = {.probed = 1};
#if defined(__linux__)
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        void *low;
        size_t size;
        if (pthread_attr_getstack(&attributes, &low, &size) == 0) {
            stack.low = (uintptr_t)low;
            stack.size = size;
        }
        pthread_attr_destroy(&attributes);
    }
#elif defined(__APPLE__)
    stack.size = pthread_get_stacksize_np(pthread_self());
    stack.low = (uintptr_t)pthread_get_stackaddr_np(pthread_self())
                - stack.size;
#endif
    return stack;
}

int
stack_enter(void)
{
    Stack stack = this_thread;
    if (!stack.probed) {
        stack = this_thread = probe_stack();
    }
    size_t room = (uintptr_t)__builtin_frame_address(0) - stack.low;
    if (room >= stack.size) {
        /* Unknown bounds, or a coroutine library's own stack. */
        return Py_EnterRecursiveCall(" in a dispatcher") ? -1 : COUNTED;
    }
    if (room > stack.size / 2) {
        extend_c_recursion_budget(1);
        return CREDITED;
    }
    if (room < Py_MIN(stack.size / 4, MAX_RESERVE)) {
        PyErr_SetString(PyExc_RecursionError,
                        "maximum recursion depth exceeded in a dispatcher");
        return -1;
    }
    return MEASURED;
}

void
stack_leave(int token)
{
    if (token == CREDITED) {
        extend_c_recursion_budget(-1);
    }
    else if (token == COUNTED) {
        Py_LeaveRecursiveCall();
    }
}
