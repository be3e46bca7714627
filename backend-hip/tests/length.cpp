// Compares `length.h` with `snprintf`, on random calls. It takes a seed and a count.

#include "../src/hsa/length.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <vector>

using namespace evenbeat;
using Words = std::vector<u64>;

static std::mt19937_64 rng;
static Counter counter;

static u64 below(u64 bound) { return rng() % bound; }

static void append(Words &words, const std::string &text) {
    const size_t start = words.size();
    words.resize(start + text.size() / 8 + 1);
    memcpy(&words[start], text.data(), text.size());
}

// Most are near a tie or a power of ten.
static double real() {
    double value;
    const u64 bits = rng() >> (below(8) ? 0 : below(64));
    memcpy(&value, &bits, sizeof value);
    const double scale = pow(10, below(4) ? (int)below(20) - 8 : (int)below(620) - 320);
    switch (below(7)) {
    case 0: return (1 - 5 * pow(10, -(int)below(12))) * scale;
    case 1: return below(2000) / 16.0;
    case 2: return nextafter(scale, below(3) * scale);
    case 3: return below(2) ? -0.0 : below(2) ? INFINITY : NAN;
    case 4: return pow(10, below(8)) - 0.5;
    default: return value;
    }
}

// Adds a conversion and its arguments, and gives its length.
static int convert(std::string &format, Words &arguments) {
    const char letter = "diuoxXcspfFeEgGgaA"[below(18)];
    std::string spec = "%";
    for (char flag : std::string("-+ #0")) spec.append(below(4) == 0, flag);
    std::string plain = spec;
    for (bool is_precision : {false, true}) {
        if (below(2)) continue;
        const bool is_starred = below(3) == 0;
        const int number = (is_starred && below(3) == 0 ? -1 : 1) * (int)below(below(10) ? 12 : 900);
        const std::string point(is_precision, '.');
        spec += point + (is_starred ? "*" : number ? std::to_string(number) : "");
        if (is_starred) arguments.push_back((u32)number);
        if (is_precision ? number >= 0 : number != 0) plain += point + std::to_string(number);
    }
    const char *const sizes[] = {"", "h", "hh", "l", "ll", "z"};
    const std::string end = (strchr("diuoxX", letter) ? sizes[below(6)] : "") + std::string(1, letter);
    format += spec + end;
    plain += end;
    if (letter == 's') {
        const std::string text(below(20), 'a');
        append(arguments, text);
        return snprintf(nullptr, 0, plain.c_str(), text.c_str());
    }
    u64 word = below(8) ? rng() >> below(64) << below(2) * below(64) : 0;
    const double value = real();
    const bool is_real = strchr("fFeEgGaA", letter);
    if (is_real) memcpy(&word, &value, sizeof word);
    arguments.push_back(word);
    return is_real ? snprintf(nullptr, 0, plain.c_str(), value) : snprintf(nullptr, 0, plain.c_str(), word);
}

static int count(const std::string &format, const Words &arguments) {
    Words words{0};
    append(words, format);
    words.insert(words.end(), arguments.begin(), arguments.end());
    const u32 cell = begin_call(counter);
    for (u64 word : words) read_word(counter, cell, word);
    return end_call(counter, cell);
}

int main(int, char **given) {
    // The call itself takes a cell, and none has the number zero.
    for (u32 conversions : {CELLS - 2, CELLS - 1}) {
        std::string format;
        for (u32 at = 0; at < conversions; ++at) format += "%c";
        if (count(format, Words(conversions, 'a')) != (conversions < CELLS - 1 ? (int)conversions : -1))
            return printf("wrong at %u conversions\n", conversions), 1;
    }
    rng.seed(atoi(given[1]));
    for (int round = atoi(given[2]); round; --round) {
        std::string format;
        Words arguments;
        int wanted = 0;
        for (int parts = below(5); parts; --parts) {
            const u64 kind = below(5), len = below(12);
            if (kind == 0) format += "%%";
            if (kind == 1) format.append(len, '5');
            wanted += kind == 0 ? 1 : kind == 1 ? len : convert(format, arguments);
        }
        const int counted = count(format, arguments);
        if (counted == wanted) continue;
        printf("seed %s: \"%s\" makes %d and not %d, with", given[1], format.c_str(), wanted, counted);
        for (u64 word : arguments) printf(" %llx", word);
        return 1;
    }
}
