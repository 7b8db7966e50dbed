// Matrix products, from tiles of the result that stay in registers.

constexpr long PANEL_VECTORS = VECTOR_BYTES == 64 ? 4 : 2;  // AVX-512 has twice the registers.
template <class T> constexpr long LANES = VECTOR_BYTES / sizeof(T);
template <class T> constexpr long PANEL = PANEL_VECTORS * LANES<T>;

// What a tile walks of the right factor stays in the first cache, and a block of the left one in the second.
constexpr long BLOCK_DEPTH = 256, BLOCK_ROWS = 144;
constexpr long SHARED_ROWS = 24;  // Threads that share out rows get a multiple of these.
constexpr long MULTIPLICATIONS_FOR_A_THREAD = 1L << 19, MULTIPLICATIONS_AT_A_TIME = 1L << 32;

// Copies a matrix into panels of columns, each of them contiguous. The last is filled up with zeros.
template <class T>
OUTLINE void pack(long depth, long columns, const T* from, long step, long stride, T* __restrict to) {
    for (long first = 0; first < columns; first += PANEL<T>) {
        long count = lesser(PANEL<T>, columns - first);
        if (step == 1 && stride != 1) {
            if (count < PANEL<T>) __builtin_memset(to, 0, sizeof(T) * PANEL<T> * depth);
            transpose<8>(count, depth, from + first * stride, stride, to, PANEL<T>);
            to += PANEL<T> * depth;
            continue;
        }
        for (long k = 0; k < depth; ++k, to += PANEL<T>) {
            const T* row = from + k * step + first * stride;
            if (count == PANEL<T> && stride == 1) {
                __builtin_memcpy(to, row, sizeof(T) * PANEL<T>);
                continue;
            }
            __builtin_memset(to, 0, sizeof(T) * PANEL<T>);
            for (long j = 0; j < count; ++j) to[j] = row[j * stride];
        }
    }
}

// Element (k, j) of `b` is at `j / PANEL * b_panel + k * b_step + j % PANEL`. Whole vectors of it may be read.
template <class T> struct Product {
    long batch, rows, columns, depth;
    const T* a;
    long a_batch, a_row, a_step;
    const T* b;
    long b_batch, b_step, b_panel;
    T* c;
    long c_batch, c_row;
    bool adds;  // to what `c` holds
    const long *rows_at, *steps_at;  // If the left factor is GATHERED, element (i, k) is at the sum of their entries.

    // The product for the rows from `begin` to `end`
    Product from(long begin, long end) const {
        Product part = *this;
        part.rows = end - begin, part.a += begin * a_row, part.c += begin * c_row;
        if (rows_at) part.rows_at += begin;
        return part;
    }
};

constexpr int GATHERED = -1;  // in the place of a number of rows

#ifndef __clang__
#pragma GCC push_options
#pragma GCC optimize("fp-contract=fast")
#endif

// With fewer `rows` than ROWS, the last row is computed again and not stored.
template <class T, int ROWS, int COLUMNS, bool GATHERS = false>
OUTLINE void tile(const Product<T>& p, const T* a, const T* b, T* c, long rows, long depth, bool adds,
                  const long* rows_at = nullptr, const long* steps_at = nullptr) {
#ifdef __clang__
#pragma clang fp contract(on)
#endif
    typedef T Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));
    constexpr int WHOLE = COLUMNS / LANES<T>, REST = COLUMNS % LANES<T>, VECTORS = WHOLE + (REST > 0);
    const long a_step = p.a_step, b_step = p.b_step, b_panel = p.b_panel, c_row = p.c_row;
    Vector sums[ROWS][VECTORS];
    const T* left[ROWS];
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; ++r) {
        if (depth >= BLOCK_DEPTH / 2) __builtin_prefetch(c + r * c_row, 1);
        const long row = r < rows ? r : rows - 1;
        left[r] = a + (GATHERS ? rows_at[row] : row * p.a_row);
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; ++v) sums[r][v] = Vector{};
    }
    for (long at = 0; depth > 0; --depth, at += a_step, b += b_step) {
        if constexpr (GATHERS) at = *steps_at++;
        Vector right[VECTORS];
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; ++v)
            right[v] = ((const Vector*)(b + v / PANEL_VECTORS * b_panel))[v % PANEL_VECTORS];
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; ++r) {
            // Otherwise gcc loads `right` again for each row, or all factors at once and then runs out of registers.
            if (ROWS > 1) asm volatile("" ::: "memory");
            T factor = left[r][at];
#pragma GCC unroll 8
            for (int v = 0; v < VECTORS; ++v) sums[r][v] += factor * right[v];
        }
    }
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; ++r, c += c_row) {
        if (r >= rows) break;
#pragma GCC unroll 8
        for (int v = 0; v < WHOLE; ++v) ((Vector*)c)[v] = adds ? ((Vector*)c)[v] + sums[r][v] : sums[r][v];
        if constexpr (REST > 0) {
            Vector last = sums[r][WHOLE];
            if (__builtin_expect(adds, false)) {
                Vector before{};
                __builtin_memcpy(&before, c + WHOLE * LANES<T>, REST * sizeof(T));
                last += before;
            }
            __builtin_memcpy(c + WHOLE * LANES<T>, &last, REST * sizeof(T));
        }
    }
}

#ifndef __clang__
#pragma GCC pop_options
#endif

// ROWS is the number of rows where one tile holds them all, or GATHERED, and else 0. They begin at `row` and `k`.
template <class T, int ROWS, int COLUMNS>
INLINE void tiles(const Product<T>& p, const T* a, const T* b, T* c, long rows, long depth, long row, long k) {
    const bool adds = p.adds || k;
    if constexpr (ROWS == GATHERED) {
        constexpr int HEIGHT = COLUMNS <= (PANEL_VECTORS - 1) * LANES<T> ? 8 : 6;
        for (; rows > 0; rows -= HEIGHT, row += HEIGHT, c += HEIGHT * p.c_row)
            tile<T, HEIGHT, COLUMNS, true>(p, a, b, c, rows, depth, adds, p.rows_at + row, p.steps_at + k);
    } else if constexpr (ROWS > 0) {
        tile<T, ROWS, COLUMNS>(p, a, b, c, ROWS, depth, adds);
    } else {
        // Sixes and fours make up any even number, and both keep the multipliers busy.
        for (; rows > 8 || rows == 5 || rows == 6; rows -= 6, a += 6 * p.a_row, c += 6 * p.c_row)
            tile<T, 6, COLUMNS>(p, a, b, c, rows, depth, adds);
        for (; rows > 0; rows -= 4, a += 4 * p.a_row, c += 4 * p.c_row)
            tile<T, 4, COLUMNS>(p, a, b, c, rows, depth, adds);
    }
}

// The columns from `begin` to `end` of one matrix of the batch. Tiles are WIDTH wide, but for a last one of REST.
template <class T, int ROWS, int WIDTH, int REST, bool ONLY_REST>
OUTLINE void multiply_part(const Product<T>& p, long matrix, long begin, long end) {
    for (long k = 0; k < p.depth; k += BLOCK_DEPTH) {
        long depth = lesser(BLOCK_DEPTH, p.depth - k);
        for (long row = 0; row < p.rows; row += BLOCK_ROWS) {
            long rows = lesser(BLOCK_ROWS, p.rows - row);
            const T* a = p.a + matrix * p.a_batch + row * p.a_row + k * p.a_step;
            for (long column = begin; column < end; column += WIDTH) {
                const T* b = p.b + matrix * p.b_batch + column / PANEL<T> * p.b_panel + k * p.b_step;
                T* c = p.c + matrix * p.c_batch + row * p.c_row + column;
                if constexpr (REST > 0)
                    if (ONLY_REST || column + WIDTH > p.columns) {
                        tiles<T, ROWS, REST>(p, a, b, c, rows, depth, row, k);
                        break;
                    }
                if constexpr (!ONLY_REST) tiles<T, ROWS, WIDTH>(p, a, b, c, rows, depth, row, k);
            }
        }
    }
}

// Returns whether a signal's handler has raised.
// COLUMNS is 0 where their number varies. The rows of `c` then have room for whole panels.
template <class T, int ROWS, long COLUMNS> OUTLINE bool multiply(Call& call, const Threads& threads, Product<T> p) {
    // One or two rows need wider tiles, or each addition waits for the one before.
    constexpr int WIDTH = COLUMNS && (ROWS == 1 || ROWS == 2) ? 8 / ROWS * LANES<T> : PANEL<T>;
    constexpr auto part = multiply_part<T, ROWS, WIDTH, COLUMNS % WIDTH, (COLUMNS > 0 && COLUMNS < WIDTH)>;
    const long work_of_a_row = p.batch * p.columns * p.depth;
    const long panels = (p.columns + WIDTH - 1) / WIDTH;
    for (long rows_left = p.rows; rows_left > 0; rows_left -= p.rows) {
        p.rows = rows_left;
        if (p.rows * work_of_a_row > MULTIPLICATIONS_AT_A_TIME)
            p.rows = lesser(p.rows, greater(BLOCK_ROWS, MULTIPLICATIONS_AT_A_TIME / work_of_a_row));
        const long work = p.rows * work_of_a_row;
        const bool by_rows = ROWS <= 0 && p.batch == 1 && panels % threads.count && p.rows > SHARED_ROWS * panels;
        const long parts = by_rows ? (p.rows + SHARED_ROWS - 1) / SHARED_ROWS : p.batch == 1 ? panels : p.batch;
        parallel(threads, parts, work / MULTIPLICATIONS_FOR_A_THREAD, [&](long begin, long end) {
            if (by_rows) return part(p.from(begin * SHARED_ROWS, lesser(end * SHARED_ROWS, p.rows)), 0, 0, p.columns);
            if (p.batch == 1) return part(p, 0, begin * WIDTH, end * WIDTH);
            for (long matrix = begin; matrix < end; ++matrix) part(p, matrix, 0, p.columns);
        });
        if (call.interrupted(work / LANES<T>)) return true;
        p = p.from(p.rows, 2 * p.rows);
    }
    return false;
}
