# cmake -S . -B build -DCMAKE_PREFIX_PATH=WHERE_CKPTD_IS_INSTALLED && cmake --build build
cmake_minimum_required(VERSION 3.20)
project(trainer LANGUAGES CXX)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED)
find_package(ckptd REQUIRED)
add_executable(trainer trainer.cpp)
target_link_libraries(trainer PRIVATE ckptd::client MPI::MPI_CXX)
