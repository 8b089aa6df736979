"""Molecular dynamics by LAMMPS, under MPI."""
