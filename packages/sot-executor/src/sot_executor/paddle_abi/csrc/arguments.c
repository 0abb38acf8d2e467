/* The memory of a tensor, laid out as a compiled program expects it. */

#include "native.h"

static DenseTensor *
as_described(PyObject *object, const Operand *operand)
{
    DenseTensor *x = as_dense_tensor(object);
    int fits = x != NULL && x->dtype == operand->dtype
        && x->shape.rank == operand->rank
        && (x->strides.rank == operand->rank || operand->rank == 0);
    return fits ? x : NULL;
}

/* Set the strides with which the program reads x. Return 1 if they are those
   of x itself, or 0 if they are those of a copy. */
static int
choose_strides(const DenseTensor *x, const Operand *operand, int64_t *strides)
{
    for (int in_place = 1;; in_place = 0) {
        int fits = 1;
        uint64_t stride = 1;
        for (int place = 0; place < operand->rank; place++) {
            int axis = axis_at(operand, place);
            uint64_t own = x->strides.at[axis];
            if (in_place && operand->free >> place & 1) {
                stride = own;
                fits &= own <= LARGEST_SIZE;
            }
            fits &= own == stride || x->shape.at[axis] == 1;
            strides[axis] = stride;
            stride *= x->shape.at[axis];
        }
        if (fits || !in_place) {
            return in_place;
        }
    }
}

int64_t *
read_free_strides(PyObject *object, const Operand *operand, int64_t *sizes)
{
    int64_t strides[MOST_AXES];
    DenseTensor *x = as_described(object, operand);
    if (x == NULL) {
        return NULL;
    }
    choose_strides(x, operand, strides);
    for (int place = 0; place < operand->rank; place++) {
        if (operand->free >> place & 1) {
            *sizes++ = strides[axis_at(operand, place)];
        }
    }
    return sizes;
}

/* Set the bytes between which x lies. Return 0 unless it has this shape and
   stays inside its allocation. */
static int
find_span(const DenseTensor *x, int64_t itemsize, const int64_t *shape,
          Span *span)
{
    const Allocation *memory = x->holder.object;
    __int128 low = x->offset, high = low + itemsize;
    for (int axis = 0; axis < x->shape.rank; axis++) {
        if (x->shape.at[axis] != shape[axis]) {
            return 0;
        }
        __int128 reach = (__int128)(shape[axis] - 1) * x->strides.at[axis];
        *(reach < 0 ? &low : &high) += reach * itemsize;
    }
    if (memory == NULL || x->holder.counter == NULL || memory->data == NULL
        || !is_on_cpu(memory) || low < 0 || high > (__int128)memory->size)
    {
        return 0;
    }
    *span = (Span){memory->data + low, memory->data + high};
    return 1;
}

#define COPY_ROW(bytes) \
    for (int64_t i = 0; i < length; i++) { \
        memcpy(to + i * (bytes), from + i * step, (bytes)); \
    }

/* Copy the axes up to this place in the order. Return the end of the copy. */
static char *
copy_axes(const DenseTensor *x, const Operand *operand, int place,
          const char *from, char *to)
{
    int axis = axis_at(operand, place);
    int64_t length = x->shape.at[axis], itemsize = operand->itemsize;
    int64_t step = x->strides.at[axis] * itemsize;
    if (place > 0) {
        for (int64_t i = 0; i < length; i++) {
            to = copy_axes(x, operand, place - 1, from + i * step, to);
        }
        return to;
    }
    switch (step == itemsize ? 0 : itemsize) {
    case 0: memcpy(to, from, length * itemsize); break;
    case 4: COPY_ROW(4); break;
    case 8: COPY_ROW(8); break;
    default: COPY_ROW(itemsize);
    }
    return to + length * itemsize;
}

Counter *
hold_argument(PyObject *object, const Operand *operand, const int64_t *shape,
              const Pool *pool, char **data, Span *span)
{
    int64_t strides[MOST_AXES];
    DenseTensor *x = as_described(object, operand);
    if (x == NULL || !find_span(x, operand->itemsize, shape, span)) {
        return NULL;
    }
    char *first = x->holder.object->data + x->offset;
    if (choose_strides(x, operand, strides)) {
        atomic_fetch_add(&x->holder.counter->uses, 1);
        *data = first;
        return x->holder.counter;
    }
    Counter *copy = operand->is_updated ? NULL
        : new_block(pool, operand->itemsize, operand->rank, shape, data);
    if (copy != NULL) {
        copy_axes(x, operand, operand->rank - 1, first, *data);
    }
    return copy;
}
