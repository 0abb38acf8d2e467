/* Looking into Paddle's tensors, and making new ones. */

#include "native.h"

#define CPU 1

static PyTypeObject **tensor_type;
static void **dense_symbol, **allocation_symbol;
static void (*construct_tensor)(Tensor *);
static void (*construct_dense)(DenseTensor *);
static void (*destruct_dense)(DenseTensor *);
static int place_word;      /* in the tail of an Allocation */

static const Symbol symbols[] = {
    {&tensor_type, "_ZN6paddle6pybind13p_tensor_typeE"},
    {&dense_symbol, "_ZTVN3phi11DenseTensorE"},
    {&allocation_symbol, "_ZTVN3phi10AllocationE"},
    {&construct_tensor, "_ZN6paddle6TensorC1Ev"},
    {&construct_dense, "_ZN3phi11DenseTensorC1Ev"},
    {&destruct_dense, "_ZN3phi11DenseTensorD1Ev"},
    {0},
};

static Place
place_of(const Allocation *allocation)
{
    Place place;
    memcpy(&place, allocation->tail + place_word, sizeof(place));
    return place;
}

int
is_on_cpu(const Allocation *allocation)
{
    return place_of(allocation).type == CPU;
}

Tensor *
as_tensor(PyObject *object)
{
    int is_tensor = tensor_type && PyObject_TypeCheck(object, *tensor_type);
    return is_tensor ? &((TensorObject *)object)->tensor : NULL;
}

DenseTensor *
as_dense_tensor(PyObject *object)
{
    Tensor *tensor = as_tensor(object);
    DenseTensor *dense = tensor ? tensor->impl.object : NULL;
    return dense && dense->class == VIRTUAL_TABLE(dense_symbol) ? dense : NULL;
}

/* A result is built as Paddle's ops build theirs, and not through DLPack:
   Paddle keeps one DLPack deleter for each address and calls it under a lock,
   so a result that was exported and imported again would hang or leak. */
typedef struct {
    Counter counter;
    DenseTensor tensor;
} CountedTensor;

typedef struct {
    Counter counter;
    Allocation allocation;
    void (*release)(void *block);
    _Alignas(64) char data[];
} Block;

static void
dispose_tensor(Counter *counter)
{
    destruct_dense(&((CountedTensor *)counter)->tensor);
}

static void
destroy_tensor(Counter *counter)
{
    free(counter);
}

static void
dispose_block(Counter *Py_UNUSED(counter))
{
}

static void
destroy_block(Counter *counter)
{
    ((Block *)counter)->release(counter);
}

static const CounterClass tensor_class = {{0}, dispose_tensor, destroy_tensor};
static const CounterClass block_class = {{0}, dispose_block, destroy_block};

Counter *
new_block(const Pool *pool, int itemsize, int rank, const int64_t *shape,
          char **data)
{
    int64_t bytes = itemsize;
    int is_huge = rank > MOST_AXES;
    for (int axis = 0; axis < rank && !is_huge; axis++) {
        is_huge = __builtin_mul_overflow(bytes, shape[axis], &bytes);
    }
    Block *block = is_huge || bytes > INT64_MAX / 2 ? NULL
        : pool->acquire(sizeof(Block) + bytes);
    if (block == NULL) {
        PyErr_NoMemory();
        return NULL;
    }
    *data = block->data;
    block->counter = (Counter){&block_class, 1, 1};
    block->allocation = (Allocation){VIRTUAL_TABLE(allocation_symbol),
                                     block->data, bytes, {0}};
    memcpy(block->allocation.tail + place_word, &(Place){.type = CPU},
           sizeof(Place));
    block->release = pool->release;
    return &block->counter;
}

/* Return a new reference to a dense tensor on the CPU, which owns *data. */
PyObject *
new_tensor(const Pool *pool, int dtype, int itemsize, int rank,
           const int64_t *shape, char **data)
{
    Block *block = (Block *)new_block(pool, itemsize, rank, shape, data);
    if (block == NULL) {
        return NULL;
    }
    CountedTensor *counted = malloc(sizeof(CountedTensor));
    PyObject *result = counted ? (*tensor_type)->tp_alloc(*tensor_type, 0)
                               : PyErr_NoMemory();
    if (result == NULL) {
        free(counted);
        drop_use(&block->counter);
        return NULL;
    }
    Tensor *tensor = as_tensor(result);
    construct_tensor(tensor);
    Dims dims = {.rank = rank}, strides = {.rank = rank};
    for (int64_t axis = rank, stride = 1; axis--; stride *= shape[axis]) {
        dims.at[axis] = shape[axis];
        strides.at[axis] = stride;
    }

    DenseTensor *dense = &counted->tensor;
    counted->counter = (Counter){&tensor_class, 1, 1};
    construct_dense(dense);
    dense->dtype = dtype;
    dense->shape = dims;
    dense->strides = strides;
    dense->holder.object = &block->allocation;
    dense->holder.counter = &block->counter;
    tensor->impl.object = dense;
    tensor->impl.counter = &counted->counter;
    return result;
}

/* The start of a DLTensor: all that guards read. */
typedef struct {
    void *data;
    int32_t device_type, device, rank;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape;                 /* borrowed from the tensor */
} TensorView;

/* Guards only compare dtypes and devices, so these keep Paddle's numbers. A
   tensor that a graph cannot hold gives -1, and no exception. */
static int
view_tensor(PyObject *object, TensorView *view)
{
    DenseTensor *dense = as_dense_tensor(object);
    if (dense == NULL || dense->holder.object == NULL) {
        return -1;
    }
    int is_empty = 0;
    for (int axis = 0; axis < dense->shape.rank; axis++) {
        is_empty |= dense->shape.at[axis] == 0;
    }
    Place place = place_of(dense->holder.object);
    *view = (TensorView){dense->holder.object->data, place.type, place.device,
                         dense->shape.rank, dense->dtype, 0, 0,
                         dense->shape.at};
    return view->data != NULL || is_empty ? 0 : -1;
}

/* The start of a DLPackExchangeAPI, of which guards call one function. */
static struct {
    uint32_t major, minor;
    void *unused[4];
    int (*view)(PyObject *, TensorView *);
} exchange_api = {.major = 1, .view = view_tensor};

static PyObject *
load_tensors(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *example;
    int dtype, has_ids;
    unsigned long long library, data;
    if (!PyArg_ParseTuple(args, "KOiKp", &library, &example, &dtype, &data,
                          &has_ids))
    {
        return NULL;
    }
    paddle_library = (void *)(uintptr_t)library;
    place_word = 1 + has_ids;       /* after a deleter, and perhaps an id */
    DenseTensor *x = find_symbols(symbols) ? as_dense_tensor(example) : NULL;
    if (x == NULL || x->dtype != dtype || x->offset != 0
        || x->shape.rank != 2 || x->shape.at[1] != 3
        || x->strides.rank != 2 || x->strides.at[0] != 3
        || (uintptr_t)x->holder.object->data != data
        || !is_on_cpu(x->holder.object))
    {
        tensor_type = NULL;
        Py_RETURN_NONE;
    }
    return PyCapsule_New(&exchange_api, "dlpack_exchange_api", NULL);
}

PyMethodDef tensor_functions[] = {
    {"load_tensors", load_tensors, METH_VARARGS, NULL},
    {0},
};
