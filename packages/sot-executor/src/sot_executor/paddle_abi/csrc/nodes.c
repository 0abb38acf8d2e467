/* The nodes of Paddle's autograd engine, and a class of our own: that of a
   PyLayer with three virtual methods overridden. A PyLayer's node drops what
   hooks return, ignores retain_graph and crashes in a second pass. Paddle
   ships no headers to subclass it with.

   Methods follow the x86-64 ABI: a result that is an object is built where the
   first argument points. Any of Paddle's may throw through these frames. */

#include "native.h"

#include <stdbool.h>
#ifdef __linux__
#  include <sys/syscall.h>
#endif

typedef struct { Tensor *first; } Slot;     /* the start of a std::vector */
typedef struct { Slot *first; } Slots;      /* of a paddle::small_vector */
typedef SHARED(Node) SharedNode;

typedef struct {
    void *destructors[2];
    Slots *(*run)(Slots *result, Node *, Slots *given, bool, bool);
    void (*clear)(Node *);
    SharedNode *(*copy)(SharedNode *result, Node *);
    void *name;
} NodeClass;

struct Node {
    const NodeClass *class;
    char unread[792];
    size_t hooks;                       /* at 800: how many, on gradients */
    char unread_too[105];
    bool is_stale;                      /* at 913, for a leaf */
    PyObject *context;                  /* at 920, for a PyLayer: owned */
    char gap[8];
    void *reduce_hooks[2];              /* at 936, for a leaf: start and end */
};

/* common::ErrorSummary, whose std::string is borrowed. */
typedef struct {
    enum {RESOURCE_EXHAUSTED = 5, PERMISSION_DENIED = 7, EXTERNAL = 12} code;
    const char *text;
    Py_ssize_t length, capacity[2];
} Summary;

#define ERROR_BYTES 128                 /* room for an EnforceNotMet */

static void **layer_symbol, **assign_symbol, *assign_clear, *error_type;
static void *destruct_error, *(*allocate_error)(size_t);
static void (*construct_error)(void *, const Summary *, const char *, int);
static void (*throw_error)(void *error, void *type, void *destructor);
static void ***(*input_metas)(Node *);
static void (*zeros_if_missing)(Tensor *, void *meta);
static void (*apply_hooks)(Slots *result, Node *, Slots *given);
static AutogradMeta *(*ensure_meta)(Tensor *);
static PyObject *(*to_python)(Tensor *, bool);
static void (*slot_from_python)(Slot *result, PyObject *list, bool);
static void (*destruct_slot)(Slot *);

static const Symbol symbols[] = {
    {&layer_symbol, "_ZTVN3egr15GradNodePyLayerE"},
    {&assign_symbol, "_ZTV14AssignGradNode"},
    /* The node of assign saves nothing, so clearing it only marks it. */
    {&assign_clear, "_ZN14AssignGradNode19ClearTensorWrappersEv"},
    {&error_type, "_ZTIN6common7enforce13EnforceNotMetE"},
    {&destruct_error, "_ZN6common7enforce13EnforceNotMetD1Ev"},
    {&allocate_error, "__cxa_allocate_exception"},
    {&construct_error,
     "_ZN6common7enforce13EnforceNotMetC1ERKNS_12ErrorSummaryEPKci"},
    {&throw_error, "__cxa_throw"},
    {&input_metas, "_ZNK3egr12GradNodeBase9InputMetaEv"},
    {&zeros_if_missing, "_ZN3egr10EagerUtils25FillZeroForEmptyGradInput"
                        "EPN6paddle6TensorERKNS_12GradSlotMetaE"},
    {&apply_hooks, "_ZN3egr12GradNodeBase18ApplyGradientHooksERKN6paddle"
                   "12small_vectorISt6vectorINS1_6TensorESaIS4_EELj15EEE"},
    {&ensure_meta, "_ZN3egr10EagerUtils13autograd_metaEPN6paddle6TensorE"},
    {&to_python, "_ZN6paddle6pybind10ToPyObjectERKNS_6TensorEb"},
    {&slot_from_python,
     "_ZN6paddle6pybind25GetTensorListFromPyObjectEP7_objectb"},
    {&destruct_slot, "_ZNSt6vectorIN6paddle6TensorESaIS1_EED1Ev"},
    {0},
};

static PyObject *pull_name;             /* owned */
static const NodeClass *layer_class, *assign_class;
static struct {
    void *offset_and_type[2];
    NodeClass methods;
} own_class;

/* Return the node of a tensor (borrowed), or NULL and no exception. */
static Node *
node_of(PyObject *object)
{
    Tensor *x = as_tensor(object);
    return x && x->meta.object ? x->meta.object->node.object : NULL;
}

/* Clear the exception that is set, and return it (owned). */
static PyObject *
take_exception(void)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

/* A pending call, which consumes the exception that it raises. */
static int
raise_exception(void *error)
{
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, NULL);
    return -1;
}

static bool
handles_signals(void)
{
#ifdef __linux__
    return syscall(SYS_gettid) == getpid();
#else
    return false;
#endif
}

/* Return a new list of tensors: context.pull(gradient, create_graph).

   An eager backward pass runs no bytecode, so Ctrl-C, or what another signal's
   handler raises, arrives once the pass is over. Paddle would turn it into an
   OSError. An exception that does not come again on a second try is taken for
   such a one, and raised again when Python next looks for signals. */
static PyObject *
pull(PyObject *context, PyObject *gradient, bool create_graph)
{
    PyObject *found, *deferred = NULL;      /* both owned */
    PyObject *args[] = {context, gradient, create_graph ? Py_True : Py_False};
    while ((found = PyObject_VectorcallMethod(pull_name, args, 3, 0)) == NULL
           && handles_signals() && !PyErr_ExceptionMatches(PyExc_MemoryError)
           && (!deferred || PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)))
    {
        Py_XSETREF(deferred, take_exception());
    }
    if (deferred && (!found || Py_AddPendingCall(raise_exception, deferred))) {
        Py_DECREF(deferred);
    }
    return found;
}

/* Clear the exception that is set, and return a C++ one (owned) that Paddle
   will turn into as similar a one as it can. */
static void *
new_paddle_error(void)
{
    Summary summary = {EXTERNAL, "", 0, {0}};
    if (PyErr_ExceptionMatches(PyExc_MemoryError)) {
        summary.code = RESOURCE_EXHAUSTED;
    }
    if (PyErr_ExceptionMatches(PyExc_RuntimeError)) {
        summary.code = PERMISSION_DENIED;
    }
    PyObject *cause = take_exception();
    PyObject *text = PyUnicode_FromFormat("%s: %S", Py_TYPE(cause)->tp_name,
                                          cause);
    const char *utf8 = text ? PyUnicode_AsUTF8(text) : NULL;
    PyErr_Clear();
    summary.text = utf8 ? utf8 : "";
    summary.length = strlen(summary.text);
    void *error = allocate_error(ERROR_BYTES);
    construct_error(error, &summary, "sot", 0);
    Py_XDECREF(text);
    Py_DECREF(cause);
    return error;
}

/* The node has one slot for its gradient, and one for all that it gives. */
static Slots *
node_run(Slots *result, Node *node, Slots *given, bool create_graph,
         bool Py_UNUSED(is_copy))
{
    zeros_if_missing(given->first->first, **input_metas(node));
    apply_hooks(result, node, given);
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *context = Py_NewRef(node->context);
    PyObject *gradient = to_python(result->first->first, false);    /* owned */
    PyObject *found = pull(context, gradient, create_graph);
    void *error = found ? NULL : new_paddle_error();
    destruct_slot(result->first);
    if (found != NULL) {
        /* Paddle's nodes clear stop_gradient. Setting the property would also
           give each tensor a node. */
        for (Py_ssize_t i = 0; i < PyList_GET_SIZE(found); i++) {
            Tensor *x = as_tensor(PyList_GET_ITEM(found, i));
            ensure_meta(x)->stops_gradient = 0;
        }
        slot_from_python(result->first, found, false);
    }
    Py_XDECREF(found);
    Py_DECREF(gradient);
    Py_DECREF(context);
    PyGILState_Release(state);
    if (error != NULL) {
        throw_error(error, error_type, destruct_error);
    }
    return result;
}

/* This follows a pass without retain_graph. The engine refuses any other. */
static void
node_clear(Node *node)
{
    assign_class->clear(node);
    PyGILState_STATE state = PyGILState_Ensure();
    Py_SETREF(node->context, Py_NewRef(Py_None));   /* copying needs one */
    PyGILState_Release(state);
}

/* paddle.grad works on copies. */
static SharedNode *
node_copy(SharedNode *result, Node *node)
{
    layer_class->copy(result, node);
    result->object->class = &own_class.methods;
    return result;
}

static PyObject *
load_nodes(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *example, *context;
    if (!PyArg_ParseTuple(args, "OO", &example, &context)
        || (pull_name = PyUnicode_InternFromString("pull")) == NULL)
    {
        return NULL;
    }
    Node *node = node_of(example);
    if (node == NULL || !find_symbols(symbols)) {
        Py_RETURN_FALSE;
    }
    layer_class = (const NodeClass *)VIRTUAL_TABLE(layer_symbol);
    assign_class = (const NodeClass *)VIRTUAL_TABLE(assign_symbol);
    own_class.offset_and_type[1] = layer_symbol[1];
    own_class.methods = (NodeClass){
        {layer_class->destructors[0], layer_class->destructors[1]},
        node_run, node_clear, node_copy, layer_class->name};
    return PyBool_FromLong(node->class == layer_class
                           && node->context == context
                           && (void *)assign_class->clear == assign_clear);
}

static PyObject *
adopt_node(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    Node *node = node_of(tensor);
    if (node != NULL && node->class == layer_class) {
        node->class = &own_class.methods;
    }
    Py_RETURN_NONE;
}

static PyObject *
clear_node(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    Node *node = node_of(tensor);
    if (node != NULL) {
        node->class->clear(node);
    }
    Py_RETURN_NONE;
}

static PyObject *
copy_handle(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    Tensor *x = as_tensor(tensor);
    return x ? to_python(x, false) : Py_NewRef(tensor);
}

static PyObject *
node_address(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    return PyLong_FromVoidPtr(node_of(tensor));
}

static PyObject *
has_gradient_hook(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    Node *node = node_of(tensor);
    return PyBool_FromLong(node != NULL && node->hooks);
}

static PyObject *
leaf_state(PyObject *Py_UNUSED(module), PyObject *leaf)
{
    enum {HOOKED = 1, STALE = 4};       /* as in engine.py */
    Node *node = node_of(leaf);
    if (node == NULL) {
        return PyLong_FromLong(0);
    }
    bool is_hooked = node->hooks
                     || node->reduce_hooks[0] != node->reduce_hooks[1];
    return PyLong_FromLong(is_hooked * HOOKED | node->is_stale * STALE);
}

PyMethodDef node_functions[] = {
    {"load_nodes", load_nodes, METH_VARARGS, NULL},
    {"adopt_node", adopt_node, METH_O, NULL},
    {"clear_node", clear_node, METH_O, NULL},
    {"copy_handle", copy_handle, METH_O, NULL},
    {"node_address", node_address, METH_O, NULL},
    {"has_gradient_hook", has_gradient_hook, METH_O, NULL},
    {"leaf_state", leaf_state, METH_O, NULL},
    {0},
};
