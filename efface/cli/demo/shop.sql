CREATE TABLE customer (id integer PRIMARY KEY, email text NOT NULL UNIQUE, name text NOT NULL,
    address_id integer NOT NULL REFERENCES address);
CREATE TABLE address (id integer PRIMARY KEY, street text NOT NULL);
CREATE TABLE payment (id integer PRIMARY KEY, customer_id integer NOT NULL REFERENCES customer,
    amount_cents integer NOT NULL);
CREATE TABLE newsletter (email text NOT NULL);

INSERT INTO address VALUES (1, '14 Larkspur Lane'), (2, '9 Quarry Road');
INSERT INTO customer VALUES
    (1, 'mary@example.com', 'Mary Okonkwo', 1),
    (2, 'pat@example.com', 'Pat Lindqvist', 2);
INSERT INTO payment VALUES (1, 1, 6400), (2, 1, 4800), (3, 2, 4000);
INSERT INTO newsletter VALUES ('Mary@Example.com'), ('pat@example.com');
