package memory

import "context"

func (c *client) Watch(ctx context.Context, name string, changed func()) error {
	k := c.key(name)
	c.mu.Lock()
	if c.watches[k] == nil {
		c.watches[k] = map[*func()]bool{}
	}
	c.watches[k][&changed] = true
	c.mu.Unlock()

	changed()
	<-ctx.Done()

	c.mu.Lock()
	defer c.mu.Unlock()
	if delete(c.watches[k], &changed); len(c.watches[k]) == 0 {
		delete(c.watches, k)
	}
	return ctx.Err()
}

func (s *store) notifyLocked(k key) {
	for changed := range s.watches[k] {
		(*changed)()
	}
}
