// GoogleTest's main, except that running no test is a failure.
#include <gtest/gtest.h>

int main(int argc, char **argv) {
    testing::InitGoogleTest(&argc, argv);
    int status = RUN_ALL_TESTS();
    if (status == 0 && testing::UnitTest::GetInstance()->successful_test_count() == 0) {
        std::fputs("error: no test case ran\n", stderr);
        return 1;
    }
    return status;
}
