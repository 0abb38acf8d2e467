/* Paddle's C++ objects, as its Linux builds lay them out with libstdc++.
   A function returns NULL or -1 with an exception set, unless it says
   otherwise. Its arguments are borrowed. */

#ifndef SOT_EXECUTOR_NATIVE_H
#define SOT_EXECUTOR_NATIVE_H

#include <Python.h>
#include <stdatomic.h>

#if !defined(__x86_64__) || !defined(__GLIBC__) || defined(__clang__)
#  define VECTORISED
#elif __GNUC__ < 12
#  define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#  define VECTORISED \
    __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#endif

/* The control block of a std::shared_ptr, and its virtual table. */
typedef struct Counter Counter;
typedef struct {
    void *destructors[2];
    void (*dispose)(Counter *);     /* after the last use */
    void (*destroy)(Counter *);     /* after the last weak use */
} CounterClass;

struct Counter {
    const CounterClass *class;
    atomic_int uses;
    atomic_int weak_uses;           /* all the uses together count as one */
};

#define VIRTUAL_TABLE(symbol) ((symbol) + 2)    /* where objects point */
#define SHARED(type) struct { type *object; Counter *counter; }

#define MOST_AXES 9
#define LARGEST_SIZE (1LL << 31)    /* keeps products within an int64 */

typedef struct {
    int64_t at[MOST_AXES];
    int rank;
} Dims;

typedef struct {
    int8_t device;
    int8_t type;
    size_t custom_type;
} Place;

typedef struct {
    void *class;
    char *data;
    size_t size;
    uint64_t tail[4];               /* has the Place, see place_of() */
} Allocation;

typedef struct {
    void *class;
    char flags[16];
    Dims shape;
    int dtype, layout;
    void *lod[3];
    size_t offset;                  /* in bytes */
    Dims strides;
    SHARED(Allocation) holder;
    void *tail[3];
} DenseTensor;

typedef struct Node Node;
typedef struct {
    void *class_and_gradient[3];
    SHARED(Node) node;
    char slot[16];
    int stops_gradient;
} AutogradMeta;

typedef struct {
    SHARED(DenseTensor) impl;       /* or a tensor of another class */
    SHARED(AutogradMeta) meta;
} Tensor;                           /* its name follows */

typedef struct {
    PyObject_HEAD
    Tensor tensor;
} TensorObject;

/* Where results get their memory. acquire() gives NULL if there is none, and
   aligns to 64 bytes. release() needs no GIL, and is never unloaded. */
typedef struct {
    void *(*acquire)(int64_t bytes);
    void (*release)(void *block);
} Pool;

/* module.c. A table of symbols ends with an empty row. */
typedef struct {
    void *pointer;                  /* to the variable for its address */
    const char *name;
} Symbol;

extern void *paddle_library;                /* from dlopen(), never closed */
int find_symbols(const Symbol *table);      /* 1 if Paddle has all, or 0 */
void drop_use(Counter *counter);            /* consumes the use */

/* tensors.c. The first two give NULL for any other object, and no exception.
   Their results are borrowed, and any Python code may invalidate them. */
Tensor *as_tensor(PyObject *object);
DenseTensor *as_dense_tensor(PyObject *object);
int is_on_cpu(const Allocation *allocation);
PyObject *new_tensor(const Pool *pool, int dtype, int itemsize, int rank,
                     const int64_t *shape, char **data);
/* Return the one use of new memory, which starts at *data. */
Counter *new_block(const Pool *pool, int itemsize, int rank,
                   const int64_t *shape, char **data);

/* arguments.c. What a program expects of a tensor: tensors.py packs this.
   Its axes have places, the innermost first. Each stride follows from the
   place before, as in a dense tensor, unless it is free. */
typedef struct {
    int64_t dtype, itemsize, rank, is_updated;
    int64_t is_strided;     /* a flat parameter follows, with the same data */
    int64_t order;          /* four bits for each place: its axis */
    int64_t free;           /* a bit for each place */
} Operand;

typedef struct {
    char *start, *end;
} Span;

static inline int
axis_at(const Operand *operand, int place)
{
    return operand->order >> 4 * place & 15;
}

/* Append a tensor's free strides to sizes, and return their end; or NULL, and
   no exception, unless it is as described. */
int64_t *read_free_strides(PyObject *object, const Operand *operand,
                           int64_t *sizes);

/* Return a new use of the memory at *data: the tensor's own, which lies in
   *span, or a copy if that has another layout and is only read. Holding the
   tensor would not do: another thread can give it new memory at any time.
   An unfit tensor gives NULL and no exception. */
Counter *hold_argument(PyObject *object, const Operand *operand,
                       const int64_t *shape, const Pool *pool, char **data,
                       Span *span);

extern PyMethodDef tensor_functions[], region_functions[], node_functions[],
                   generator_functions[];

#endif
