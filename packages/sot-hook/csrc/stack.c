/* The plain interpreter makes Python calls without using the C stack, but under a hook each takes
   several hundred bytes of it. So that a program can recurse as deeply as it could before, frames
   move to a new segment once a quarter of the thread's stack is used. The rest is left to C code,
   which counts on having most of a stack. Where segments cannot be used, recursion is refused once
   only a quarter is left. */

#include "stack.h"

#include <stdint.h>

#ifdef _WIN32
#  include <windows.h>
#  define _Thread_local __declspec(thread)
#  define stack_position() ((uintptr_t)_AddressOfReturnAddress())
#else
#  include <pthread.h>
#  define stack_position() ((uintptr_t)__builtin_frame_address(0))
#endif

/* Stacks grow downwards on every platform that CPython supports. */
typedef struct {
    uintptr_t lowest;
    size_t size;
} Stack;

/* The stack that this thread is running on. Its size is 0 until it is first needed. */
static _Thread_local Stack stack;

static Stack
thread_stack(void)
{
#if defined(_WIN32)
    ULONG_PTR lowest, highest;
    GetCurrentThreadStackLimits(&lowest, &highest);
    return (Stack){lowest, highest - lowest};
#elif defined(__APPLE__)
    size_t size = pthread_get_stacksize_np(pthread_self());
    return (Stack){(uintptr_t)pthread_get_stackaddr_np(pthread_self()) - size, size};
#else
    /* For the main thread the real figures come from /proc, which may be missing. */
    size_t size = 128 * 1024;
    void *lowest = (void *)(stack_position() - size);
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstack(&attributes, &lowest, &size);
        pthread_attr_destroy(&attributes);
    }
    return (Stack){(uintptr_t)lowest, size};
#endif
}

/* On a stack that some other library made, this exceeds stack.size, and nothing is checked. */
static inline size_t
bytes_left(void)
{
    return stack_position() - stack.lowest;
}

int
stack_is_deep(void)
{
    if (stack.size == 0) {
        stack = thread_stack();
    }
    return bytes_left() < stack.size / 4 * 3;
}

#ifdef __GLIBC__

#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

/* Address space only: a page costs memory once it is touched. */
#define SEGMENT_SIZE ((size_t)16 << 20)
#define GUARD_SIZE ((size_t)64 << 10)

/* Kept at the top of its own mapping, since the old stack may have no room for two contexts. */
typedef struct {
    ucontext_t caller;
    ucontext_t callee;
    void (*function)(void *);
    void *argument;
} Segment;

/* One is kept, so that a loop whose calls cross the boundary does not map memory each time. */
static Segment *spare;

/* makecontext cannot pass a pointer. The GIL is held from setting this to reading it. */
static Segment *starting;

static char *
segment_base(Segment *segment)
{
    return (char *)(segment + 1) - SEGMENT_SIZE;
}

/* The caller owns the result, which is NULL if there is no memory. */
static Segment *
segment_acquire(void)
{
    if (spare != NULL) {
        Segment *segment = spare;
        spare = NULL;
        return segment;
    }
    char *base = mmap(NULL, SEGMENT_SIZE, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (base == MAP_FAILED) {
        return NULL;
    }
    mprotect(base, GUARD_SIZE, PROT_NONE);
    return (Segment *)(base + SEGMENT_SIZE) - 1;
}

static void
segment_release(Segment *segment)
{
    if (spare != NULL) {
        munmap(segment_base(spare), SEGMENT_SIZE);
    }
    spare = segment;
}

static void
segment_main(void)
{
    Segment *segment = starting;
    Stack outer = stack;
    stack = (Stack){(uintptr_t)segment->callee.uc_stack.ss_sp, segment->callee.uc_stack.ss_size};
    segment->function(segment->argument);
    stack = outer;
    /* Returning restores the caller's signal mask, which would undo any change made meanwhile. */
    pthread_sigmask(SIG_SETMASK, NULL, &segment->caller.uc_sigmask);
}

static void
segment_run(Segment *segment)
{
    getcontext(&segment->callee);
    segment->callee.uc_link = &segment->caller;
    segment->callee.uc_stack.ss_sp = segment_base(segment) + GUARD_SIZE;
    segment->callee.uc_stack.ss_size = SEGMENT_SIZE - GUARD_SIZE - sizeof(Segment);
    makecontext(&segment->callee, segment_main, 0);
    starting = segment;
    swapcontext(&segment->caller, &segment->callee);
}

static int
call_on_new_segment(void (*function)(void *), void *argument)
{
    /* greenlet switches by copying stretches of the stack, which must therefore be in one piece. */
    PyObject *modules = PySys_GetObject("modules");
    if (modules == NULL || PyDict_GetItemString(modules, "greenlet") != NULL) {
        return -1;
    }
    Segment *segment = segment_acquire();
    if (segment == NULL) {
        return -1;
    }
    segment->function = function;
    segment->argument = argument;
    segment_run(segment);
    segment_release(segment);
    return 0;
}

#else

static int
call_on_new_segment(void (*Py_UNUSED(function))(void *), void *Py_UNUSED(argument))
{
    return -1;
}

#endif

int
stack_call_with_room(void (*function)(void *), void *argument)
{
    if (call_on_new_segment(function, argument) == 0) {
        return 0;
    }
    if (bytes_left() < stack.size / 4) {
        return -1;
    }
    function(argument);
    return 0;
}
