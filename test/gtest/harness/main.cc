/* The test programs' main. With LANEWAY_TEST_TAP set, they also report in TAP, for automake. */
#include <gtest/gtest.h>

#include <iostream>
#include <sstream>

namespace
{

class TapPrinter : public testing::EmptyTestEventListener
{
    void OnTestEnd(const testing::TestInfo &test) override
    {
        const testing::TestResult &result = *test.result();

        /* The test's own output may have left a line open. */
        std::cout << (result.Failed() ? "\nnot ok " : "\nok ") << ++count_ << " "
                  << test.test_suite_name() << "." << test.name();
        if (result.Skipped()) {
            std::cout << " # SKIP " << skip_reason(result);
        }
        std::cout << std::endl;
        for (int i = 0; i < result.total_part_count(); i++) {
            if (result.GetTestPartResult(i).failed()) {
                print_as_comment(result.GetTestPartResult(i));
            }
        }
    }

    /* The plan comes last, so a program that crashed has none. */
    void OnTestProgramEnd(const testing::UnitTest &) override
    {
        std::cout << "1.." << count_ << std::endl;
    }

    static std::string skip_reason(const testing::TestResult &result)
    {
        std::string text = result.GetTestPartResult(result.total_part_count() - 1).message();

        return text.empty() ? "no reason given" : text.substr(0, text.find('\n'));
    }

    static void print_as_comment(const testing::TestPartResult &part)
    {
        std::stringstream text;

        text << part;
        for (std::string line; std::getline(text, line);) {
            std::cout << "# " << line << std::endl;
        }
    }

    unsigned count_ = 0;
};

} // namespace

int main(int argc, char **argv)
{
    testing::InitGoogleTest(&argc, argv);
    testing::UnitTest &all = *testing::UnitTest::GetInstance();
    bool prints_tap = getenv("LANEWAY_TEST_TAP") != nullptr;

    if (prints_tap) {
        all.listeners().Append(new TapPrinter);
    }
    int status = RUN_ALL_TESTS();
    /* Automake would count a failing status as one more failure. */
    return prints_tap && all.failed_test_count() > 0 ? 0 : status;
}
