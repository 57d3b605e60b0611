-- +goose Up
CREATE TABLE accounts (id BIGINT PRIMARY KEY, balance BIGINT NOT NULL);
INSERT INTO accounts VALUES (42, 100);
