// Calls torch's dispatcher through its stable C interface. `dispatcher.py` writes the descriptions that are read here.

struct Shim {
    int (*dispatch)(const char*, const char*, long*, unsigned long);
    int (*from_memory)(const void*, long, const long*, const long*, long, int, int, int, long*);
    int (*copy)(long, long, int);
    int (*release)(long);
    int (*new_list)(unsigned long, long*);
    int (*append)(long, long);
    int (*new_string)(const char*, unsigned long, long*);
    void* (*allocate)(unsigned long);
    unsigned long version;
};

class Description {
    enum Tag { WORD, TENSOR, SOME, LIST, STRING };
    static constexpr long MOST_VALUES = 32;
    const long* next;
    const void* const* addresses;
    const Shim& shim;

    long value() {
        long made = 0;
        const long tag = *next++;
        if (tag == WORD) {
            made = *next++;
        } else if (tag == TENSOR) {
            const long position = next[0], dtype = next[1], rank = next[2];
            shim.from_memory(addresses[position], rank, next + 3, next + 3 + rank, 0, dtype, 0, 0, &made);
            next += 3 + 2 * rank;
        } else if (tag == SOME) {
            made = (long)shim.allocate(sizeof(long));
            *(long*)made = value();
        } else if (tag == LIST) {
            long count = *next++;
            for (shim.new_list(count, &made); count > 0; --count) shim.append(made, value());
        } else {
            shim.new_string((const char*)next[0], next[1], &made);
            next += 2;
        }
        return made;
    }

public:
    Description(const long* words, const void* const* addresses)
        : next(words + 1), addresses(addresses), shim(*(const Shim*)words[0]) {}

    // False if torch has failed. The dispatcher takes over its arguments, and hands over its results.
    bool run() {
        const char *name = (const char*)next[0], *overload = (const char*)next[1];
        const long arguments = next[2], results = next[3];
        long stack[MOST_VALUES];
        next += 4;
        for (long i = 0; i < arguments; ++i) stack[i] = value();
        if (shim.dispatch(name, overload, stack, shim.version)) return false;
        bool is_done = true;
        for (long i = 0; i < results; ++i) {
            if (const long target = value()) {
                is_done &= !shim.copy(target, stack[i], 0);
                shim.release(target);
            }
            shim.release(stack[i]);
        }
        return is_done;
    }
};

// Returns whether it has raised. A call without a description goes through Python, and so does one that has failed.
OUTLINE bool torch_raises(Call& call, const long* const* descriptions, long number, const void* const* addresses) {
    if (descriptions[number] && Description(descriptions[number], addresses).run()) return false;
    return call.python_raises(number, addresses);
}
