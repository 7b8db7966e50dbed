// What one call needs beside arithmetic: memory, threads, and the way back into Python.
// These files include no header, because parsing one would take longer than compiling a loop.

extern "C" {
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
int PyErr_CheckSignals();
void* PyObject_CallFunction(void*, const char*, ...);
void Py_DecRef(void*);
void* malloc(unsigned long);
void free(void*);
long clock();
}

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))

#if defined(__AVX512F__)
constexpr long VECTOR_BYTES = 64;
#elif defined(__AVX__)
constexpr long VECTOR_BYTES = 32;
#else
constexpr long VECTOR_BYTES = 16;
#endif

template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a > b ? a : b; }

// The OpenMP runtime is torch's own, so that one pool of threads serves both.
struct Threads {
    long count;
    void (*start)(void (*)(void*), void*, unsigned, unsigned);
    int (*number)();
    int (*size)();
};

struct Range {
    const Threads& threads;
    long count;
    void (*run)(const void*, long, long);
    const void* body;
};

static void run_share(void* argument) {
    const Range& range = *(Range*)argument;
    long number = range.threads.number(), size = range.threads.size();
    range.run(range.body, range.count * number / size, range.count * (number + 1) / size);
}

// Calls `body(begin, end)` for parts of `[0, count)`. `shares` is how many threads the work can keep busy.
template <class Body> INLINE void parallel(const Threads& threads, long count, long shares, const Body& body) {
    auto run = [](const void* body, long begin, long end) __attribute__((noinline)) { (*(Body*)body)(begin, end); };
    if (threads.count < 2 || !threads.start || count < 2 || shares < 2) return run(&body, 0, count);
    Range range{threads, count, run, &body};
    // A team of another size than torch's would make the pool end and start threads.
    threads.start(run_share, &range, threads.count, 0);
}

// One block for many slots, which malloc then keeps from call to call. It grows when their sizes do.
class Arena {
    void* memory = nullptr;  // the latest block, which begins with the address of the one before
    long size = -1;

    char* allocate(long bytes) {
        char* block = (char*)malloc(bytes + 64);
        if (!block) return nullptr;
        *(void**)block = memory;
        memory = block;
        return block;
    }

    __attribute__((noinline)) void release() {
        while (void* block = memory) {
            memory = *(void**)block;
            free(block);
        }
    }

public:
    ~Arena() { release(); }

    // False if there is no memory. What the slots held before is lost. A sanitizer needs them apart.
    __attribute__((noinline)) bool divide(long count, const long* bytes, char** slots) {
#ifdef __SANITIZE_ADDRESS__
        release();
        for (long i = 0; i < count; ++i) {
            if (!allocate(bytes[i])) return false;
            slots[i] = (char*)memory + 64;
        }
#else
        long total = 0;
        for (long i = 0; i < count; ++i) total += (greater(bytes[i], 0L) + 63) / 64 * 64;
        if (total > size) {
            release();
            if (!allocate(size = size < 0 ? total : total + total / 2)) return false;
        }
        char* next = (char*)memory + 64 - (unsigned long)memory % 64;
        for (long i = 0; i < count; next += (greater(bytes[i++], 0L) + 63) / 64 * 64) slots[i] = next;
#endif
        return true;
    }
};

// Lives as long as a call, and holds the GIL only while it is in Python.
class Call {
    static constexpr long WORK_BETWEEN_LOOKS = 1 << 22, MICROSECONDS_BETWEEN_POLLS = 50000;
    void *callback, *thread;
    long work_left = WORK_BETWEEN_LOOKS, polled = 0;

    __attribute__((noinline, cold)) bool poll() {
        work_left = WORK_BETWEEN_LOOKS;
        long now = clock();
        if (!polled) polled = now;
        if (now - polled < MICROSECONDS_BETWEEN_POLLS) return false;
        polled = now;
        PyEval_RestoreThread(thread);
        bool raised = PyErr_CheckSignals() != 0;
        thread = PyEval_SaveThread();
        return raised;
    }

public:
    explicit Call(void* callback) : callback(callback), thread(PyEval_SaveThread()) {}

    ~Call() { PyEval_RestoreThread(thread); }

    // Whether a signal's handler has raised, after `work` more operations.
    __attribute__((always_inline)) bool interrupted(long work) {
        return __builtin_expect((work_left -= work) < 0, false) && poll();
    }

    // Whether the callback has raised.
    __attribute__((noinline)) bool python_raises(long number, const void* const* addresses) {
        PyEval_RestoreThread(thread);
        void* result = PyObject_CallFunction(callback, "ll", number, (long)addresses);
        if (result) Py_DecRef(result);
        thread = PyEval_SaveThread();
        return !result;
    }
};
