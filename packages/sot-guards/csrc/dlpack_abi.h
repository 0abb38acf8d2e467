/* The part of the DLPack 1.x binary interface that a shape check reads. */

#ifndef SOT_GUARDS_DLPACK_ABI_H
#define SOT_GUARDS_DLPACK_ABI_H

#include <stdint.h>

#define EXCHANGE_CAPSULE_NAME "dlpack_exchange_api"
#define EXCHANGE_MAJOR_VERSION 1

/* DLTensor. The pointers belong to the tensor, and any Python code may
   invalidate them. */
typedef struct {
    void *data;
    int32_t device_type;
    int32_t device_id;
    int32_t rank;
    uint8_t type_code;
    uint8_t type_bits;
    uint16_t type_lanes;
    int64_t *shape;
    int64_t *strides;
    uint64_t byte_offset;
} TensorView;

/* Return 0, or -1 with a Python exception set. */
typedef int (*ViewFunction)(void *object, TensorView *view);

/* The start of DLPackExchangeAPI. */
typedef struct ExchangeApi {
    uint32_t major;
    uint32_t minor;
    const struct ExchangeApi *older;    /* for an earlier major version */
    void (*allocate)(void);
    void (*export_owned)(void);
    void (*import_owned)(void);
    ViewFunction view;                  /* optional */
} ExchangeApi;

#endif
