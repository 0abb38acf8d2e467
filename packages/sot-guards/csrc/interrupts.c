/* Holding back interrupts while a dispatcher works.

   An interrupt is an exception that a signal handler raises, or that another
   thread sends with PyThreadState_SetAsyncExc. CPython delivers one almost
   anywhere. Inside a guard, a translator or an entry, that would leave the
   call half done, with no frame whose clean-up could run. So a dispatcher holds
   them, and what it calls asks for them at points of its own choosing.

   CPython has no switch for either kind, so each is diverted:
   - Only the main thread runs signal handlers. While it holds interrupts, the
     runtime has no main thread, and signals stay pending.
   - PyThreadState_SetAsyncExc gives the exception to the newest thread state
     with the wanted id. While a thread holds interrupts, that is its inbox: a
     spare thread state, which never runs. */

#define Py_BUILD_CORE_MODULE
#include "native.h"

#ifdef HAVE_FORK
#include <pthread.h>
#endif

#define INBOX_NAME "sot_guards.inbox"

/* A RecursionError would be as harmful as an interrupt, and the program can
   lower the limit in mid-call. So a thread that holds may go this far past it. */
#define SPARE_FRAMES 50

typedef struct {
    bool is_holding;
    bool is_main;               /* meaningful while it is holding */
    PyObject *pending;          /* strong: the interrupt to deliver, or NULL */
    time_t since;               /* when it became pending */
    PyThreadState *inbox;       /* NULL, or owned by the thread state's dict */
} Thread;

static _Thread_local Thread this_thread;

/* The inbox */

/* After a fork, and at exit, CPython itself deletes all other thread states. */
static void
forget_inbox(void)
{
    this_thread.inbox = NULL;
}

static void
delete_inbox(PyObject *capsule)
{
    PyThreadState *inbox = PyCapsule_GetPointer(capsule, INBOX_NAME);
    if (inbox == this_thread.inbox && !is_finalizing()) {
        forget_inbox();
        PyThreadState_Clear(inbox);
        PyThreadState_Delete(inbox);
    }
}

/* Borrowed. NULL, with no exception, if the thread cannot have one. */
static PyThreadState *
inbox_of(Thread *thread)
{
    if (is_finalizing()) {
        return NULL;
    }
    if (thread->inbox == NULL && !PyErr_Occurred()) {
        PyObject *dict = PyThreadState_GetDict();
        PyThreadState *inbox = dict ? PyThreadState_New(PyInterpreterState_Get()) : NULL;
        PyObject *capsule = inbox ? PyCapsule_New(inbox, INBOX_NAME, delete_inbox) : NULL;
        if (capsule != NULL && PyDict_SetItemString(dict, INBOX_NAME, capsule) == 0) {
            thread->inbox = inbox;
        }
        Py_XDECREF(capsule);
        PyErr_Clear();
    }
    return thread->inbox;
}

/* Holding and releasing */

static void
hold(Thread *thread)
{
    PyThreadState *tstate = PyThreadState_Get(), *inbox = inbox_of(thread);
    thread->is_holding = true;
    extend_recursion_limit(tstate, SPARE_FRAMES);
    thread->is_main = *main_thread_id() == tstate->thread_id;
    if (thread->is_main) {
        *main_thread_id() = 0;
    }
    if (inbox != NULL) {
        inbox->thread_id = tstate->thread_id;
        if (tstate->async_exc != NULL) {    /* sent during a call into C */
            Py_XSETREF(inbox->async_exc, tstate->async_exc);
            tstate->async_exc = NULL;
        }
    }
}

/* Return what the inbox has received, a new reference, or NULL. */
static PyObject *
release(Thread *thread)
{
    PyThreadState *tstate = PyThreadState_Get();
    PyThreadState *inbox = is_finalizing() ? NULL : thread->inbox;
    thread->is_holding = false;
    extend_recursion_limit(tstate, -SPARE_FRAMES);
    if (thread->is_main) {
        *main_thread_id() = tstate->thread_id;
    }
    if (inbox == NULL) {
        return NULL;
    }
    PyObject *sent = inbox->async_exc;
    inbox->async_exc = NULL;
    inbox->thread_id = 0;
    return sent;
}

/* This steals interrupt. An earlier one that is pending becomes its context. */
static void
postpone(Thread *thread, PyObject *interrupt)
{
    PyObject *earlier = thread->pending;
    thread->pending = interrupt;
    if (earlier == NULL) {
        thread->since = time(NULL);
    }
    if (earlier != NULL && earlier != interrupt) {
        PyException_SetContext(interrupt, earlier);
    }
    else {
        Py_XDECREF(earlier);
    }
}

/* Release, and make a pending interrupt of whatever has arrived. Signal
   handlers run here. They may call a dispatcher, which must not deliver what
   is pending for this one. */
static void
release_and_collect(Thread *thread)
{
    PyObject *sent = release(thread), *earlier = thread->pending;
    bool is_main = thread->is_main;
    thread->pending = NULL;
    PyObject *raised = is_main && PyErr_CheckSignals() < 0 ? take_exception() : NULL;
    thread->pending = earlier;
    if (raised != NULL) {
        postpone(thread, raised);
    }
    if (sent != NULL) {
        /* Only delivering it stops the interpreter from looking for it. */
        PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), sent);
        Py_DECREF(sent);
        Py_XDECREF(PyRun_String("None", Py_eval_input, PyThreadState_GetDict(), NULL));
        if (PyErr_Occurred()) {
            postpone(thread, take_exception());
            PyException_SetTraceback(thread->pending, Py_None);
        }
    }
}

/* Return 0 if nothing is pending. Otherwise raise it, and return -1. */
static int
deliver(void *Py_UNUSED(argument))
{
    PyObject *interrupt = this_thread.pending;
    if (interrupt == NULL || this_thread.is_holding) {
        return 0;
    }
    this_thread.pending = NULL;
    restore_exception(interrupt);
    return -1;
}

bool
interrupts_hold(void)
{
    Thread *thread = &this_thread;
    bool was_holding = thread->is_holding;
    if (!was_holding) {
        hold(thread);
    }
    return was_holding;
}

PyObject *
interrupts_release(bool was_holding, PyObject *result)
{
    if (was_holding) {
        return result;
    }
    Thread *thread = &this_thread;
    PyObject *error = result == NULL ? take_exception() : NULL;
    release_and_collect(thread);
    if (thread->pending == NULL) {
        if (error != NULL) {
            restore_exception(error);
        }
        return result;
    }
    PyObject *interrupt = thread->pending;
    thread->pending = NULL;
    Py_XDECREF(result);
    if (error != NULL && error != interrupt) {
        PyException_SetContext(interrupt, Py_NewRef(error));
    }
    Py_XDECREF(error);
    restore_exception(interrupt);
    return NULL;
}

bool
interrupts_pending(void)
{
    Thread *thread = &this_thread;
    if (thread->is_holding) {
        release_and_collect(thread);
        hold(thread);
    }
    return thread->pending != NULL;
}

/* For Python */

static PyObject *
interrupt_is_pending(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(interrupts_pending());
}

static PyObject *
take_interrupt(PyObject *Py_UNUSED(module), PyObject *argument)
{
    long seconds = PyLong_AsLong(argument);
    if (seconds == -1 && PyErr_Occurred()) {
        return NULL;
    }
    if (!interrupts_pending()
        || (seconds > 0 && difftime(time(NULL), this_thread.since) < seconds))
    {
        Py_RETURN_NONE;
    }
    PyObject *interrupt = this_thread.pending;
    this_thread.pending = NULL;
    return interrupt;
}

static PyObject *
postpone_interrupt(PyObject *Py_UNUSED(module), PyObject *interrupt)
{
    if (!PyExceptionInstance_Check(interrupt) || !this_thread.is_holding) {
        PyErr_SetString(PyExc_TypeError,
                        "only an exception can be postponed, and only beneath a dispatcher");
        return NULL;
    }
    postpone(&this_thread, Py_NewRef(interrupt));
    Py_RETURN_NONE;
}

/* Have the interpreter raise what is pending at its next check. */
static void
hand_to_interpreter(Thread *thread)
{
    if (thread->is_main) {
        (void)Py_AddPendingCall(deliver, NULL);     /* if it is full, the interrupt waits */
    }
    else {
        PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), (PyObject *)Py_TYPE(thread->pending));
        Py_CLEAR(thread->pending);
    }
}

static PyObject *
call_released(PyObject *function, bool shielded)
{
    Thread *thread = &this_thread;
    if (!thread->is_holding) {
        return PyObject_CallNoArgs(function);
    }
    release_and_collect(thread);
    PyObject *kept = NULL;
    time_t since = thread->since;
    if (shielded) {
        kept = thread->pending;
        thread->pending = NULL;
    }
    else if (thread->pending != NULL) {
        hand_to_interpreter(thread);
    }
    PyObject *result = PyObject_CallNoArgs(function);
    hold(thread);
    if (kept != NULL) {
        postpone(thread, kept);
        thread->since = since;
    }
    return result;
}

static PyObject *
call_interruptibly(PyObject *Py_UNUSED(module), PyObject *function)
{
    return call_released(function, false);
}

static PyObject *
call_shielded(PyObject *Py_UNUSED(module), PyObject *function)
{
    return call_released(function, true);
}

static PyObject *
thread_switches(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromUnsignedLong(gil_switch_count());
}

static PyMethodDef functions[] = {
    {"interrupt_is_pending", interrupt_is_pending, METH_NOARGS,
     "Run the handlers of signals that have arrived. Is there an interrupt to deliver?"},
    {"take_interrupt", take_interrupt, METH_O,
     "The interrupt that has been pending for that many seconds, or None.\n"
     "The caller must deliver it."},
    {"postpone_interrupt", postpone_interrupt, METH_O,
     "Make an exception the pending interrupt."},
    {"call_interruptibly", call_interruptibly, METH_O,
     "Call a function with interrupts released. The interpreter raises a pending one at its next check."},
    {"call_shielded", call_shielded, METH_O,
     "Call a function with interrupts released, but for one that is already pending."},
    {"thread_switches", thread_switches, METH_NOARGS,
     "How often the GIL has passed from one thread to another."},
    {0},
};

int
interrupts_init(PyObject *module)
{
#ifdef HAVE_FORK
    if (pthread_atfork(NULL, NULL, forget_inbox) != 0) {
        PyErr_NoMemory();
        return -1;
    }
#endif
    return PyModule_AddFunctions(module, functions);
}
