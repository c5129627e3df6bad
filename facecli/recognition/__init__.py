"""Similarity, the impostor model, the gallery, identification, verification, retrieval and clustering.

It takes arrays and returns records.
"""
