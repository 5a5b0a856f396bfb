"""Answers in which only some parts are items: JSON, lists, and marked spans of free text."""
