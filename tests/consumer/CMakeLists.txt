cmake_minimum_required(VERSION 3.16)
project(consumer CXX)

find_package(ckpt 0.1 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(grpc REQUIRED IMPORTED_TARGET grpc++)

add_executable(job job.cc)
target_link_libraries(job ckpt::ckpt PkgConfig::grpc)
