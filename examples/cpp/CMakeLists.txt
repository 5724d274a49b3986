cmake_minimum_required(VERSION 3.16)
project(couloir_examples CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(couloir 0.1 REQUIRED)

add_executable(containers containers.cpp)
target_link_libraries(containers couloir::couloir)

add_executable(graph_engine graph_engine.cpp)
target_link_libraries(graph_engine couloir::static)
