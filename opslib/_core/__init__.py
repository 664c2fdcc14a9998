"""What every layer shares: infos, packs and their checks, and the contracts of a backend."""
