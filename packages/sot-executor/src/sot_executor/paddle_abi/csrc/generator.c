/* Dropout's masks, drawn from Paddle's own std::mt19937_64 by vector code,
   where Paddle draws a number at a time. */

#include "native.h"

#define WORDS 312
#define MIDDLE 156
#define LOW_BITS 0x7FFFFFFFULL

typedef struct {
    uint64_t words[WORDS];
    atomic_size_t used;
} Twister;

typedef SHARED(Twister) SharedTwister;
static void **(*default_generator)(void);
static void (*twister_of)(SharedTwister *result, void *generator);

static const Symbol symbols[] = {
    {&default_generator, "_ZN3phi19DefaultCPUGeneratorEv"},
    {&twister_of, "_ZN3phi9Generator12GetCPUEngineEv"},
    {0},
};

static inline uint64_t
twisted(uint64_t word, uint64_t next, uint64_t opposite)
{
    uint64_t mixed = (word & ~LOW_BITS) | (next & LOW_BITS);
    return opposite ^ (mixed >> 1) ^ (-(mixed & 1) & 0xB5026F5AA96619E9);
}

VECTORISED static void
twist(uint64_t *x)
{
    for (int i = 0; i < MIDDLE; i++) {
        x[i] = twisted(x[i], x[i + 1], x[i + MIDDLE]);
    }
    for (int i = MIDDLE; i < WORDS - 1; i++) {
        x[i] = twisted(x[i], x[i + 1], x[i - MIDDLE]);
    }
    x[WORDS - 1] = twisted(x[WORDS - 1], x[0], x[MIDDLE - 1]);
}

/* The last two blocks overlap, so that no word is left to scalar code. */
VECTORISED static void
compare(const uint64_t *restrict words, uint64_t least, char *restrict kept)
{
    for (int block = 0; block < WORDS; block += 64) {
        int first = Py_MIN(block, WORDS - 64);
        for (int i = first; i < first + 64; i++) {
            uint64_t x = words[i];
            x ^= (x >> 29) & 0x5555555555555555;
            x ^= (x << 17) & 0x71D67FFFEDA60000;
            x ^= (x << 37) & 0xFFF7EEE000000000;
            kept[i] = (x ^ (x >> 43)) >= least;
        }
    }
}

/* Paddle's ops draw with no lock and no GIL. So words are claimed atomically
   from the live generator, which never moves back for another thread. */
static PyObject *
fill_mask(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long address, count, threshold;
    if (!PyArg_ParseTuple(args, "KKK", &address, &count, &threshold)) {
        return NULL;
    }
    SharedTwister shared;           /* owned */
    twister_of(&shared, *default_generator());
    Twister *twister = shared.object;
    for (size_t done = 0; done < count;) {
        size_t used = atomic_load(&twister->used);
        size_t first = used < WORDS ? used : 0;
        size_t run = Py_MIN(WORDS - first, count - done);
        if (used >= WORDS) {
            twist(twister->words);
        }
        char kept[WORDS];
        compare(twister->words, threshold, kept);
        if (atomic_compare_exchange_strong(&twister->used, &used, first + run))
        {
            memcpy((char *)(uintptr_t)address + done, kept + first, run);
            done += run;
        }
    }
    drop_use(shared.counter);
    Py_RETURN_NONE;
}

static PyObject *
load_generator(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(find_symbols(symbols));
}

PyMethodDef generator_functions[] = {
    {"load_generator", load_generator, METH_NOARGS, NULL},
    {"fill_mask", fill_mask, METH_VARARGS, NULL},
    {0},
};
