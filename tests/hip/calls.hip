// Tests of the HIP interface.
//
//   calls          runs the cases that hold under AMD's runtime too
//   calls --list   names those
//   calls NAME...  runs these cases

#include "harness.h"

#include "access.h"
#include "addresses.h"
#include "concurrent.h"
#include "graphs.h"
#include "isolation.h"
#include "kernels.h"
#include "memory.h"
#include "order.h"
#include "random_memory.h"
#ifndef __NVCC__
#include "session.h"
#endif

int main(int count, char** arguments) {
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    std::vector<std::string> names(arguments + 1, arguments + count);
    bool list = names == std::vector<std::string>{"--list"};
    if (list || names.empty()) {
        names.clear();
        for (const Case& each : cases)
            if (each.portable) names.push_back(each.name);
    }
    for (const std::string& name : names) {
        auto named = [&](const Case& each) { return each.name == name; };
        auto found = std::find_if(cases.begin(), cases.end(), named);
        if (found == cases.end()) {
            std::fprintf(stderr, "no case is called %s\n", name.c_str());
            return 2;
        }
        std::printf(list ? "%s\n" : "== %s\n", name.c_str());
        if (!list) found->run();
    }
    return failures != 0;
}
