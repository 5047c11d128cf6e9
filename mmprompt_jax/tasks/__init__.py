"""Losses, class weights and scores."""
