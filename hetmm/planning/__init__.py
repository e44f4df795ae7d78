"""Shapes and profiles in, plans and tasks out. Nothing here touches an array or a device."""
