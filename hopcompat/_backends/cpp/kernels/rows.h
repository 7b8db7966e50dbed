// Products of a few rows with a matrix that is read once, where it lies. Memory bounds them, so a copy would not pay.

// Element (k, j) of `b` is at `k * b_step + j * b_panel`, and one of these two strides is 1. So is `a_step`.
#ifndef __clang__
#pragma GCC push_options
#pragma GCC optimize("fp-contract=fast")
#endif

template <class T, int ROWS, int COLUMNS> INLINE void dots(const Product<T>& p, const T* a, const T* b, T* c) {
#ifdef __clang__
#pragma clang fp contract(on)
#endif
    typedef T Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));
    Vector sums[ROWS][COLUMNS] = {};
    long k = 0;
    for (; k + LANES<T> <= p.depth; k += LANES<T>)
#pragma GCC unroll 4
        for (int j = 0; j < COLUMNS; ++j) {
            __builtin_prefetch(b + (j + COLUMNS) * p.b_panel + k);
            Vector right = *(const Vector*)(b + j * p.b_panel + k);
#pragma GCC unroll 4
            for (int r = 0; r < ROWS; ++r) sums[r][j] += *(const Vector*)(a + r * p.a_row + k) * right;
        }
#pragma GCC unroll 4
    for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 4
        for (int j = 0; j < COLUMNS; ++j) {
            T total = across_lanes<T>(sums[r][j], [](auto x, auto y) { return x + y; });
            for (long rest = k; rest < p.depth; ++rest) total += a[r * p.a_row + rest] * b[j * p.b_panel + rest];
            c[r * p.c_row + j] = total;
        }
}

// Adds `STEPS` rows of `b`, each times a number of `a`, to every row of `c`.
template <class T, int STEPS> INLINE void add_rows(const Product<T>& p, const T* a, const T* b, T* c, long columns) {
#ifdef __clang__
#pragma clang fp contract(on)
#endif
    typedef T Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));
    const long rows = p.rows, a_row = p.a_row, b_step = p.b_step, c_row = p.c_row;
    long j = 0;
    for (; j + LANES<T> <= columns; j += LANES<T>) {
        Vector right[STEPS];
#pragma GCC unroll 8
        for (int k = 0; k < STEPS; ++k) {
            __builtin_prefetch(b + (k + STEPS) * b_step + j, 0, 2);
            right[k] = *(const Vector*)(b + k * b_step + j);
        }
        for (long r = 0; r < rows; ++r) {
            Vector sum = {};
#pragma GCC unroll 8
            for (int k = 0; k < STEPS; ++k) sum += a[r * a_row + k] * right[k];
            *(Vector*)(c + r * c_row + j) += sum;
        }
    }
    for (; j < columns; ++j)
        for (long r = 0; r < rows; ++r) {
            T sum = 0;
            for (int k = 0; k < STEPS; ++k) sum += a[r * a_row + k] * b[k * b_step + j];
            c[r * c_row + j] += sum;
        }
}

template <class T, int ROWS, int COLUMNS> INLINE void all_dots(const Product<T>& p, const T* a, const T* b, T* c) {
    long r = 0;
    for (; r + ROWS <= p.rows; r += ROWS) dots<T, ROWS, COLUMNS>(p, a + r * p.a_row, b, c + r * p.c_row);
    if constexpr (ROWS > 1)
        for (; r < p.rows; ++r) dots<T, 1, COLUMNS>(p, a + r * p.a_row, b, c + r * p.c_row);
}

// ROWS is 0 where the rows of `b` are contiguous. Otherwise its columns are, and meet that many rows of `a` at a time.
template <class T, int ROWS> OUTLINE void stream_part(const Product<T>& p, long matrix, long begin, long end) {
    const T *a = p.a + matrix * p.a_batch, *b = p.b + matrix * p.b_batch;
    T* c = p.c + matrix * p.c_batch;
    if constexpr (ROWS > 0) {
        constexpr int COLUMNS = VECTOR_BYTES == 64 || ROWS < 3 ? 4 : 2;
        for (; begin + COLUMNS <= end; begin += COLUMNS) all_dots<T, ROWS, COLUMNS>(p, a, b + begin * p.b_panel, c + begin);
        for (; begin < end; ++begin) all_dots<T, 1, 1>(p, a, b + begin * p.b_panel, c + begin);
    } else {
        for (long r = 0; r < p.rows; ++r) __builtin_memset(c + r * p.c_row + begin, 0, (end - begin) * sizeof(T));
        long k = 0;
        for (; k + 8 <= p.depth; k += 8) add_rows<T, 8>(p, a + k, b + k * p.b_step + begin, c + begin, end - begin);
        for (; k < p.depth; ++k) add_rows<T, 1>(p, a + k, b + k * p.b_step + begin, c + begin, end - begin);
    }
}

#ifndef __clang__
#pragma GCC pop_options
#endif

// Returns whether a signal's handler has raised.
template <class T, int ROWS> OUTLINE bool stream(Call& call, const Threads& threads, const Product<T>& p) {
    constexpr long ELEMENTS_FOR_A_THREAD = 1 << 16;
    const long elements = p.batch * p.columns * p.depth, parts = p.batch == 1 ? (p.columns + 63) / 64 : p.batch;
    parallel(threads, parts, elements / ELEMENTS_FOR_A_THREAD, [&](long begin, long end) {
        if (p.batch == 1) return stream_part<T, ROWS>(p, 0, lesser(begin * 64, p.columns), lesser(end * 64, p.columns));
        for (long matrix = begin; matrix < end; ++matrix) stream_part<T, ROWS>(p, matrix, 0, p.columns);
    });
    return call.interrupted(elements * p.rows / LANES<T>);
}
