// Where a graph comes from: a file in the DIMACS shortest-path format, or a generated grid.
#pragma once

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

constexpr uint32_t MOST_NODES = INT32_MAX;

struct Arc {
    uint32_t tail, head, weight;
};

// Nodes count from zero here, and from one in files and in output.
struct ArcList {
    uint32_t nodes = 0;
    std::vector<Arc> arcs;
};

inline uint32_t parse_number(const std::string &text, const char *what, uint32_t least,
                             uint32_t most) {
    uint64_t value = 0;
    bool valid = !text.empty();
    for (size_t i = 0; valid && i < text.size(); i++) {
        value = value * 10 + (text[i] - '0');
        valid = text[i] >= '0' && text[i] <= '9' && value <= most;
    }
    if (!valid || value < least)
        throw std::runtime_error(std::string(what) + " must be a whole number from " +
                                 std::to_string(least) + " to " + std::to_string(most));
    return value;
}

inline void split_words(const std::string &line, std::vector<std::string> &words) {
    const char *blank = " \t\r\v\f";
    words.clear();
    for (size_t at = line.find_first_not_of(blank); at != std::string::npos;) {
        const size_t end = line.find_first_of(blank, at);
        words.push_back(line.substr(at, end - at));
        at = line.find_first_not_of(blank, end);
    }
}

// Reads `c` comment lines, one `p sp NODES ARCS` line, and then an `a FROM TO LENGTH` line per arc.
inline ArcList read_dimacs(const std::string &path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::runtime_error(path + ": " + std::strerror(errno));

    ArcList list;
    uint32_t promised = 0;
    size_t number = 0, problem_line = 0;
    const auto error_at = [&](size_t line, const std::string &what) {
        return std::runtime_error(path + ": line " + std::to_string(line) + ": " + what);
    };
    const auto take = [&](const std::vector<std::string> &words) {
        if (words[0] == "p") {
            if (problem_line) throw std::runtime_error("a second `p` line");
            if (words.size() != 4 || words[1] != "sp")
                throw std::runtime_error("expected `p sp NODES ARCS`");
            list.nodes = parse_number(words[2], "the number of nodes", 1, MOST_NODES);
            promised = parse_number(words[3], "the number of arcs", 0, UINT32_MAX);
            problem_line = number;
        } else if (words[0] == "a") {
            if (!problem_line) throw std::runtime_error("an arc before the `p sp NODES ARCS` line");
            if (words.size() != 4) throw std::runtime_error("expected `a FROM TO LENGTH`");
            if (list.arcs.size() == promised)
                throw std::runtime_error("more arcs than the " + std::to_string(promised) +
                                         " that the `p` line declares");
            list.arcs.push_back({parse_number(words[1], "a node", 1, list.nodes) - 1,
                                 parse_number(words[2], "a node", 1, list.nodes) - 1,
                                 parse_number(words[3], "a length", 0, UINT32_MAX)});
        } else {
            throw std::runtime_error("expected a line that starts with `c`, `p` or `a`");
        }
    };

    std::vector<std::string> words;
    for (std::string line; std::getline(file, line);) {
        if (++number == 1 && line.compare(0, 3, "\xEF\xBB\xBF") == 0) line.erase(0, 3);
        split_words(line, words);
        if (words.empty() || words[0][0] == 'c') continue;
        try {
            take(words);
        } catch (const std::runtime_error &error) {
            throw error_at(number, error.what());
        }
    }
    if (file.bad()) throw std::runtime_error(path + ": " + std::strerror(errno));
    if (!problem_line) throw std::runtime_error(path + ": there is no `p sp NODES ARCS` line");
    if (list.arcs.size() != promised)
        throw error_at(problem_line, "declares " + std::to_string(promised) + " arcs, but " +
                                         std::to_string(list.arcs.size()) + " follow");
    return list;
}

// Four arcs a node must be countable in 32 bits.
constexpr uint32_t MOST_GRID_NODES = UINT32_MAX / 4;

// A square of two-way streets, 100 to 999 long, one in eight of them missing. Every 32nd row and
// column is an unbroken highway, on which the same stretch counts a third as much.
inline ArcList road_grid(uint32_t nodes) {
    uint32_t width = 1;
    while (width * width < nodes) width++;

    ArcList list;
    list.nodes = nodes;
    uint64_t state = 1;
    const auto street = [&](uint32_t from, uint32_t to, bool highway) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        const uint32_t random = state >> 32;
        if (!highway && random % 8 == 0) return;
        const uint32_t length = (100 + random / 8 % 900) / (highway ? 3 : 1);
        list.arcs.push_back({from, to, length});
        list.arcs.push_back({to, from, length});
    };
    for (uint32_t node = 0; node < nodes; node++) {
        const uint32_t row = node / width, column = node % width;
        if (column + 1 < width && node + 1 < nodes) street(node, node + 1, row % 32 == 0);
        if (node + width < nodes) street(node, node + width, column % 32 == 0);
    }
    return list;
}
