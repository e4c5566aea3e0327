"""Hinge trees and ferns."""
