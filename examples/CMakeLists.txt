# cmake -B build -DCMAKE_PREFIX_PATH=/opt/laneway && cmake --build build
cmake_minimum_required(VERSION 3.13)
project(laneway_examples C)

find_package(ucx 1.22 REQUIRED)

foreach(example tags rma am_client am_server)
    add_executable(${example} ${example}.c)
    target_link_libraries(${example} ucx::ucp ucx::ucs)
endforeach()
