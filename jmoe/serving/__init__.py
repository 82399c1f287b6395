"""Adapters that put jmoe inside other people's servers. Each imports its stack only when used."""
