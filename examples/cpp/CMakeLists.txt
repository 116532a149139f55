cmake_minimum_required(VERSION 3.18)
project(softmax CXX)

find_package(OpenPTO REQUIRED)
add_executable(softmax softmax.cpp)
target_link_libraries(softmax PRIVATE OpenPTO::tilefwk)
