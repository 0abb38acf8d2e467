/* Another tool's frame hook, loaded with ctypes: it counts frames and passes them on. */

#include <Python.h>

static _PyFrameEvalFunction earlier;
static int frames;

static PyObject *
count(PyThreadState *tstate, struct _PyInterpreterFrame *frame, int throwing)
{
    frames++;
    return earlier(tstate, frame, throwing);
}

void
install(void)
{
    earlier = _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get());
    _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), count);
}

void
uninstall(void)
{
    _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), earlier);
}

int
frames_seen(void)
{
    return frames;
}

/* 0 for no hook, 1 for this one, 2 for any other. */
int
on_top(void)
{
    _PyFrameEvalFunction top = _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get());
    return top == _PyEval_EvalFrameDefault ? 0 : top == count ? 1 : 2;
}
